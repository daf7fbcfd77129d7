"""Samples and history in, profiles out. No I/O and no clock."""
