"""`power sweep`: run the same work at each power setting, and say which is best.

`design` checks a request against the hardware, chooses the knobs' `values`, and makes a `Sweep`
(see `records`). `locks` looks for clocks that the owner has locked. `runner` makes its runs into a
`journal`: `workers` do a command or the `kernels/`, and `run_meter` measures them. `analysis` turns
runs into results, with `confidence` for the statistics. `outputs` writes those, through `tables`
and `html_report`.
"""
