"""Devices, sensors, knobs and leases.

`gpu` is the interface that `nvidia` (with `nvml_calls`, `nvidia_health` and `gpm`), `cuda_only` and
`amd` (with `amd_library`) fill, and `survey` reads every card through it. A vendor's library can
hang or crash, so `probe` runs the survey in a child. `numbering` says how `cuda` counts the cards,
and `visible` which ones a process may use. `rapl` and `cpufreq` read the CPUs, through `sysfs`.
`claims` says who has each card, `checkpoint` moves a process off one and back, and `knobs/` changes
power settings.
"""
