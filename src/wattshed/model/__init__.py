"""The nouns that every layer shares, with their units and errors. No I/O and no clock."""
