"""Machines made of Linux namespaces, on a network that has loopback alone.

Each has its own name, processes, accounts, /run and /tmp, and all of it goes when it is closed.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import wattshed
from tests.standin.waiting import eventually

USERS = {"ada": 2001, "bob": 2002, "cyd": 2003}
LAB_GID = 2100
SHARED = "/mnt"
HOME = "/run/scratch/var/lib/wattshed"
_PROGRAMS = ("unshare", "nsenter", "setpriv", "ip", "pgrep")
_FIRST_PROCESS = "import os, signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); os.read(0, 1)"
_NO_ROUTE = "import socket; socket.socket(type=socket.SOCK_DGRAM).connect_ex(('127.0.0.1', 9))"


def why_not_here():
    if os.geteuid() != 0:
        return "needs root, to act as other users"
    if missing := [name for name in _PROGRAMS if not _which(name)]:
        return f"needs {missing[0]}"
    if subprocess.run(["unshare", "-nmpuf", "--mount-proc", "true"]).returncode:
        return "needs the right to make namespaces"
    return None


class Network:
    def __init__(self, folder):
        """The machines all see `folder`/shared at /mnt."""
        self.folder, self.shared = folder, folder / "shared"
        self.shared.mkdir()
        self.shared.chmod(0o1777)
        self.machines = []
        self._holder = _hold(["unshare", "-n", "sh", "-c", "echo; read _"])
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        # With loopback still down, this shows that the kernel counts such attempts.
        subprocess.run([*self.enter, sys.executable, "-c", _NO_ROUTE], check=True)
        self._attempts_before = 0
        self._attempts_before = self.attempts_to_leave()
        assert self._attempts_before == 1
        script = "ip link set lo up; for n in 2 3 4; do ip addr add 127.0.0.$n/32 dev lo; done"
        subprocess.run([*self.enter, "sh", "-ec", script], check=True, env=_environment())

    def machine(self, name, users=USERS):
        self.machines.append(Machine(self, name, f"127.0.0.{len(self.machines) + 2}", users))
        return self.machines[-1]

    def attempts_to_leave(self):
        """Connections that found no route, and questions for the name server, which is absent."""
        place = Path(f"/proc/{self._holder.pid}/net")
        rows = [line.split() for line in (place / "snmp").read_text().splitlines()]
        counts = {
            names[0] + name: value
            for names, values in zip(rows[::2], rows[1::2], strict=True)
            for name, value in zip(names, values, strict=True)
        }
        with suppress(FileNotFoundError):
            counts |= dict(line.split() for line in (place / "snmp6").read_text().splitlines())
        wanted = ("Ip:OutNoRoutes", "Ip6OutNoRoutes", "Udp:NoPorts")
        return sum(int(counts.get(name, 0)) for name in wanted) - self._attempts_before

    def close(self):
        for machine in self.machines:
            machine.close()
        self._holder.communicate()


class Machine:
    def __init__(self, network, name, address, users):
        self.name, self.address, self.users = name, address, users
        self.variables = _environment()
        self._network, self._own = network, network.folder / name
        (self._own / "scratch").mkdir(parents=True)
        _write_accounts(self._own, users)
        self._boot()

    def reboot(self):
        """Every process ends at once. /mnt and the system queue's home are kept."""
        self.close()
        self._boot()

    def _boot(self):
        network, own = self._network, self._own
        (own / "boot_id").write_text(f"{uuid.uuid4()}\n")
        steps = [
            f"hostname {self.name}",
            f"mount --bind {own}/boot_id /proc/sys/kernel/random/boot_id",
            *(
                f"mount --bind {own}/{f} /etc/{f}"
                for f in ("passwd", "group", "hosts", "resolv.conf")
            ),
            f"mount --bind {network.shared} {SHARED}",
            "mount -t tmpfs -o mode=755 none /run",
            f"mkdir /run/scratch; mount --bind {own}/scratch /run/scratch",
            *_opening_steps(),
            # The loader stops at a file of the right name that is not a library.
            "mkdir /run/lib /run/sys; touch /run/lib/libnvidia-ml.so.1",
            "echo",
            # The first process of a namespace must collect its orphans.
            f"exec {sys.executable} -c {shlex.quote(_FIRST_PROCESS)}",
        ]
        unshare = ["unshare", "-mpuf", "--mount-proc", "--kill-child"]
        self._holder = _hold([*network.enter, *unshare, "sh", "-ec", "\n".join(steps)])
        first = subprocess.check_output(["pgrep", "-P", str(self._holder.pid)], text=True).strip()
        self._enter = ["nsenter", "-t", first, "-m", "-n", "-p", "-u", f"--wdns={SHARED}"]
        self.root = Path(f"/proc/{first}/root")

    def command(self, *words, user=None):
        uid = self.users.get(user)
        switch = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--init-groups"] if user else []
        return [*self._enter, *switch, *map(str, words)]

    def call(self, *words, user=None, status=0, variables=None, input=""):
        result = subprocess.run(
            self.command(*words, user=user),
            input=input,
            capture_output=True,
            text=True,
            timeout=280,
            env=self.variables | {"HOME": f"/tmp/{user or 'root'}"} | (variables or {}),
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    def run(self, *words, **options):
        result = self.call(sys.executable, "-P", "-m", "wattshed", *words, **options)
        assert "Traceback" not in result.stderr
        return result

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def sh(self, script, *options, user, **more):
        """Submit a script, and return its job's id."""
        return int(self.run("submit", *options, "--", "sh", "-c", script, user=user, **more).stdout)

    def finish(self, job):
        self.run("wait", job, "--timeout", "250s", status=None)
        return self.json("show", job)

    def until(self, job, state):
        eventually(lambda: self.json("show", job)["state"] == state, 200)

    def install_queue(self, settings=""):
        self.run("daemon", "install", "--root", "/run/scratch")
        self.path(f"{HOME}/config.toml").write_text(settings)
        self.start_queue()

    def start_queue(self):
        """As systemd would."""
        self.run("daemon", "start", variables={"WATTSHED_HOME": HOME})

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def kill(self, *names):
        """Processes of this machine's alone, by their exact names."""
        pids = [pid for name in names for pid in self.call("pgrep", "-x", name).stdout.split()]
        self.call("kill", "-KILL", *pids)

    def close(self):
        self._holder.send_signal(signal.SIGKILL)
        self._holder.communicate()


def _hold(command):
    """Start a process that says when it is ready, and ends if we do."""
    pipe = subprocess.PIPE
    holder = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=_environment())
    assert holder.stdout.readline()
    return holder


def _which(name):
    return shutil.which(name, path=_environment()["PATH"])


def _environment():
    kept = {k: v for k, v in os.environ.items() if k.startswith("PYTHON")}
    return kept | {
        "PATH": f"{os.path.dirname(sys.executable)}:/usr/sbin:/usr/bin:/sbin:/bin",
        "LD_LIBRARY_PATH": "/run/lib",
        "WATTSHED_SYSFS": "/run/sys",
        "LANG": "C.UTF-8",
    }


def _write_accounts(folder, users):
    everyone = {"root": 0, **users}
    files = {
        "passwd": [f"{name}:x:{uid}:{uid}::/tmp/{name}:/bin/sh" for name, uid in everyone.items()],
        "group": [*(f"{name}:x:{uid}:" for name, uid in everyone.items()), f"lab:x:{LAB_GID}:ada"],
        "hosts": ["127.0.0.1 localhost", "127.0.0.2 alder", "127.0.0.3 birch", "127.0.0.4 cedar"],
        "resolv.conf": ["nameserver 127.0.0.1", "options timeout:1 attempts:1"],
    }
    # torchrun looks up the name of each peer, in this form.
    files["hosts"] += [f"::ffff:{line}" for line in files["hosts"]]
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")
        (folder / name).chmod(0o644)


def _opening_steps():
    """A new /tmp, and a way for every user to this Python, which may lie in root's home."""
    source = Path(wattshed.__file__).parents[1]
    needed = sorted({Path(each).resolve() for each in (sys.base_prefix, sys.prefix, source)})
    closed = {up for path in needed for up in path.parents if not up.stat().st_mode & 0o001}
    covered = sorted({Path("/tmp"), *closed})
    hidden = [shlex.quote(str(p)) for p in needed if not set(p.parents).isdisjoint(covered)]
    return [
        *(f"mkdir /run/keep{n}; mount --bind {path} /run/keep{n}" for n, path in enumerate(hidden)),
        *(
            f"mkdir -p {up}; mount -t tmpfs -o mode=755 none {up}"
            for up in map(shlex.quote, map(str, covered))
        ),
        "chmod 1777 /tmp",
        *(f"mkdir -p {path}; mount --bind /run/keep{n} {path}" for n, path in enumerate(hidden)),
    ]
