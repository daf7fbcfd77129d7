"""Two real daemons in a cluster, with the test's own thread where Ray would be."""

import os
import select
import threading
from contextlib import suppress
from pathlib import Path

from wattshed.cluster.membership import Membership, head_socket, nodes_socket, write_membership
from wattshed.config.home import Home
from wattshed.host import sockets

NO_RAY = str(Path(__file__).with_name("no_ray"))


def path_without_ray():
    return os.pathsep.join(filter(None, [NO_RAY, os.environ.get("PYTHONPATH")]))


def enrol(folder, name, role="member", address="127.0.0.3", identity=None):
    fields = {"name": name, "identity": identity or name, "address": address}
    write_membership(Home(folder), Membership(role=role, head="127.0.0.2:1", **fields))


class Cable:
    """While it is plugged in, it lays a new stream whenever the last one ends."""

    def __init__(self, head, member):
        self._ends = nodes_socket(Home(head)), head_socket(Home(member))
        self._cut = threading.Event()
        self._thread = None
        self.delay_s = 0

    def plug(self):
        self._cut.clear()
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def cut(self):
        self._cut.set()
        self._thread.join()

    def _carry(self):
        while not self._cut.wait(0.1):
            with (
                suppress(OSError),
                sockets.connect(self._ends[0]) as a,
                sockets.connect(self._ends[1]) as b,
            ):
                while not self._cut.is_set():
                    for end in select.select([a, b], [], [], 0.05)[0]:
                        if self._cut.wait(self.delay_s) or not (data := end.recv(1 << 16)):
                            raise ConnectionResetError
                        (b if end is a else a).sendall(data)
