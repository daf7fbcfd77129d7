"""Killing the containers that an attempt started, which are children of Docker's daemon.

The job's `docker` is `supervisor/wrappers/docker`. It labels each container, and writes down the
command that reaches its daemon. That is the owner's text, so it runs with the owner's rights.
"""

import os
import signal
import subprocess
from contextlib import suppress

from wattshed.host.identity import IdentityError
from wattshed.node.folder import AttemptFolder

# After this, a container that is still on a GPU keeps jobs off it, as any outsider does.
_TIMEOUT_S = 20.0
# With -a, since one that is just starting is not listed as running. `kill` waits for its end.
_SCRIPT = """
sort -u "$1" | while read -r client; do
    ids=$(eval "$client" 'ps -aq --filter "label=wattshed.attempt=$2"' < /dev/null)
    if [ "$ids" ]; then eval "$client" 'kill $ids' < /dev/null; fi
done
rm "$1"
"""


def may_have_containers(folder: AttemptFolder) -> bool:
    """Until `kill_containers` has run to its end."""
    return os.path.lexists(folder.docker_clients)


def kill_containers(folder: AttemptFolder) -> None:
    """They are not removed, since one may hold the job's results."""
    if not may_have_containers(folder):
        return
    with suppress(OSError, IdentityError, subprocess.SubprocessError):
        user = folder.owner()
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "sh", folder.docker_clients, folder.own],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
            user=user and user.uid,
            group=user and user.gid,
            extra_groups=user and user.groups,
        )
        try:
            shell.wait(_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            os.killpg(shell.pid, signal.SIGKILL)
