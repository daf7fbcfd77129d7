"""Devices, sensors, knobs and leases.

`gpu` is the interface that `nvidia` and `amd` fill, and `survey` reads every card through it. A
vendor's library can hang or crash, so `probe` runs the survey in a child. `rapl` reads the CPUs.
"""
