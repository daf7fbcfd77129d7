"""`wattshed serve SERVICE.toml`: the proxy around `routing`.

program           starts, drains and stops the rest
routes            answers a request, refuses it or passes it on
exchange          one request's trip to a replica and back
request_fields    the model, key and prompt in it
groups            the replicas that serve each model
dispatch          gives it one of them, or queues it
catalogue         the one list of models
endpoint, pool    a replica's health and models, and its connections
listed, managed   the replicas: servers in the `service_file`, or jobs in the queue
replica_job       one such job, which `service_jobs` reaches the queue for
kinds, learned    what is learned of replicas, and the file that keeps it
totals, metrics   what was served, and /metrics
"""

import wattshed.serve.http  # noqa: F401  (It names the extra if that is missing.)
