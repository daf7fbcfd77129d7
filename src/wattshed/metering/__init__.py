"""Sensors in, joules out.

`ledger` turns raw counters into totals that never fall. The `meter` process keeps one ledger for a
queue, `link` is its client, `tally` is one job's part of it and `spool` is its history. `measure`
keeps a ledger of its own, and needs no meter.
"""
