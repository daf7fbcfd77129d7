"""Settings, and the files and options that people write."""
