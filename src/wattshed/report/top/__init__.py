"""`wattshed top`: a `screen` lays out `tables`, in `columns` that fit the `terminal`."""
