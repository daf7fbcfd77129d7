"""`wattshed serve SERVICE.toml`: the proxy around `routing`.

A request passes `routes`, waits in `dispatch` if it must, and makes an `exchange` with an
`endpoint` over an `upstream` connection. Endpoints come from the `service_file`, as `listed`
servers or as `managed` jobs. `program` puts these together.
"""

import wattshed.serve.http  # noqa: F401  (It says so when the extra is missing.)
