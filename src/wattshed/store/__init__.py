"""The queue on disk, in SQLite. Only the daemon writes it."""
