"""Which replica takes a request, and how many replicas to keep. No I/O, and time is an argument.

`router` is the entry. A `replica` reports what it sees to its `kind`, which learns its `capacity`
and its `power` curve. `packing` orders replicas by those, and `scaling` counts how many are needed.
"""
