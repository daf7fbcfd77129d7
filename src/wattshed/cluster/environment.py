"""The variables under which Ray runs: with no calls to outside hosts, and with our credentials."""

import os

from wattshed.cluster.membership import Membership
from wattshed.config.home import Home

CONFINED = os.path.join(os.path.dirname(__file__), "confined")
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With its statistics off, a head still reports once that they are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_enable_metrics_collection": "0",
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
    # A job that fills the host's memory is no reason to kill the way to it.
    "RAY_memory_monitor_refresh_ms": "0",
    # We keep nothing in Ray, so a node whose head has gone had better start afresh soon.
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",
    # Or it takes a minute to notice that the head which answers is a new one.
    "RAY_raylet_liveness_self_check_interval_ms": "3000",
    "RAY_ROTATION_MAX_BYTES": str(16 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}


def ray_variables(home: Home, membership: Membership) -> dict[str, str]:
    # Unless this file is in its HOME, Ray asks the cloud providers' metadata servers who it is.
    with open(os.path.join(home.cluster, "ray_bootstrap_config.yaml"), "w") as file:
        file.write("{}\n")
    variables = _QUIET | {
        "PYTHONPATH": os.pathsep.join(filter(None, [CONFINED, os.environ.get("PYTHONPATH")])),
        "RAY_WATTSHED_ADDRESS": membership.address,
    }
    if membership.secret is None:
        return variables | membership.variables
    from wattshed.cluster.credentials import credential_variables

    return {
        **variables,
        **credential_variables(home.cluster, membership.secret, membership.address),
        "HOME": home.cluster,
        "WATTSHED_HOME": home.path,
    }
