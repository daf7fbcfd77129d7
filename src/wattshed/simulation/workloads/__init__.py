"""From a file, or the queue's history, to a workload that the simulator can trust.

sources   chooses the reader, and takes what it found through the steps below
document  reads the JSON workload
table     reads a typed table
sacct     reads Slurm's accounting records
history   reads the queue's own ledger
recorded  turns the runs of those last two into jobs
trace     is what every reader returns
cluster   gives a trace its devices, and its speeds on a type that is new to it
checks    refuses what could not be simulated, and says what is still missing

`docs/reference/workloads.md` describes the formats.
"""

from wattshed.simulation.workloads.sources import read_workload, without_added

__all__ = ["read_workload", "without_added"]
