"""Jobs as people read them: a `listing`, `details`, a `batch` and `results`, in `phrases`."""
