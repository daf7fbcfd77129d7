"""The queue as a state machine: events in, instructions out. No I/O and no clock."""
