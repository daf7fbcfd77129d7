"""Sensors in, joules out.

`totals` turns raw counters into totals that never fall. The `meter` process keeps a queue's, `link`
is its client, `tally` is one job's part of them and `spool` is their history. `measure` keeps
totals of its own, and needs no meter.
"""
