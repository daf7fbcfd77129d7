"""What clients may ask of the daemon.

`listener` reads one of the `requests`, and `server` passes it, with its `context`, to a handler:

jobs/       list, search, show, wait and log
submission  submit, and changes: cancel, hold, release, edit and retry. They keep to `limits`,
            store `code`, keep to `visibility`, and find the jobs that a word means in `selection`
plan, devices, reservations, services, nodes, history and doctor have the requests about each
"""
