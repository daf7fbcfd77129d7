"""The commands that talk to a queue's daemon. `session` has what they share.

`submit` queues work, `change` alters it, `watch` looks at it, `results` reads its output, `live`
has `top` and `web`, and `admin` looks after the queue.
`cluster`, `daemon`, `report`, `reserve` and `slurm` are one command each.
"""
