"""Where a queue keeps its state."""

import os

from wattshed.model.errors import BadInputError

_NETWORK_FILESYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "afs", "9p"}
    | {"fuse.sshfs", "fuse.glusterfs"}
)


class Home:
    """The folder of one queue, and the names inside it. Only its owner may enter it."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = path or os.environ.get("WATTSHED_HOME") or default_home()
        self.path = os.path.abspath(os.path.expanduser(chosen))
        self.config = self._inside("config.toml")
        self.database = self._inside("queue.db")
        self.socket = self._inside("daemon.sock")
        self.lock = self._inside("daemon.lock")
        self.daemon_log = self._inside("daemon.log")
        self.attempts = self._inside("attempts")
        self.logs = self._inside("logs")
        self.meter = self._inside("meter")
        self.profiles = self._inside("profiles")

    def create(self) -> None:
        try:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            if os.stat(self.path).st_uid != os.geteuid():
                raise BadInputError(
                    f"{self.path} belongs to another user. Set WATTSHED_HOME to a folder of yours."
                )
            # A folder that holds other things too keeps its mode. Each of ours is private anyway.
            ours = {os.path.basename(path).split(".")[0] for path in vars(self).values()}
            if ours.issuperset(name.split(".")[0] for name in os.listdir(self.path)):
                os.chmod(self.path, 0o700)
            for folder in (self.attempts, self.logs, self.meter, self.profiles):
                os.makedirs(folder, mode=0o700, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise BadInputError(
                f"{error.filename} cannot hold the queue ({error.strerror}). "
                "Set WATTSHED_HOME to a folder of yours on a local disk."
            ) from None

    def _inside(self, name: str) -> str:
        return os.path.join(self.path, name)


def default_home() -> str:
    """A folder on a local disk: SQLite's locks and Unix sockets do not work across hosts."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if on_network_filesystem(state):
        return f"/var/tmp/wattshed-{os.geteuid()}"
    return os.path.join(state, "wattshed")


def on_network_filesystem(path: str, mounts: str = "/proc/self/mounts") -> bool:
    resolved = os.path.realpath(path) + "/"
    nearest, kind = "", ""
    with open(mounts, errors="surrogateescape") as table:
        for line in table:
            _, place, filesystem, *_ = line.split()
            place = place.replace("\\040", " ").rstrip("/") + "/"
            if resolved.startswith(place) and len(place) >= len(nearest):
                nearest, kind = place, filesystem
    return kind in _NETWORK_FILESYSTEMS
