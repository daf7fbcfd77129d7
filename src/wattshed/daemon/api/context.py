"""One request being served: who asks, what they may do, and the queue for them to read."""

import grp
import os
import pwd
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from wattshed.config.settings import Settings
from wattshed.daemon.engine import Engine
from wattshed.model.errors import WattshedError
from wattshed.model.jobs.job import Job


class Caller(NamedTuple):
    """From the socket's peer credentials on `node`, and never from the request."""

    uid: int
    user: str
    node: str

    def require_host_owner(self, to: str) -> None:
        """Only in a system queue can anyone but the daemon's own user be asking."""
        if self.uid != os.geteuid():
            raise WattshedError(f"only root may {to}.")


class Call:
    """It has no way to change the queue. A handler that does so is given the `Engine` too."""

    def __init__(self, engine: Engine, caller: Caller, looked_at_s: Mapping[str, float]) -> None:
        self.caller, self.user = caller, caller.user
        self.home, self._agent = engine.home, engine.agent
        self.state, self.store, self.planner = engine.state, engine.store, engine.planner
        self.nodes, self.homes = engine.nodes, engine.homes
        self.jobs, self.states = engine.jobs, engine.states
        self.jobs_in_memory = engine.jobs_in_memory
        self.looked_at_s = looked_at_s
        # What the caller is told besides the answer.
        self.warnings: list[str] = []
        self.notes: list[str] = []

    @property
    def settings(self) -> Settings:
        return self._agent.settings

    @cached_property
    def is_admin(self) -> bool:
        if not self.home.system or self.caller.uid == 0:
            return True
        admins = self.settings.users.admins
        with suppress(KeyError):
            # A name counts only with the uid that it has here, where the settings were written.
            if admins and pwd.getpwnam(self.user).pw_uid == self.caller.uid:
                return is_among(self.user, admins)
        return False

    def owns(self, job: Job) -> bool:
        return not self.home.system or (job.user, job.uid) == (self.user, self.caller.uid)

    def may_touch(self, job: Job) -> bool:
        """Whether the caller may change the job, and see its command and its log."""
        return self.owns(job) or self.is_admin

    def require_admin(self, to: str) -> None:
        if not self.is_admin:
            raise WattshedError(f"only an admin of this queue may {to}.")

    def commit(self, engine: Engine) -> None:
        """Put a change on disk before it is acknowledged, or say that it is not there."""
        engine.flush()
        if fault := engine.store_fault:
            self.warnings.append(f"this is in force, but a crash would undo it: {fault}.")


def is_among(user: str, names: Collection[str]) -> bool:
    """`names` are users', and groups' with a % in front."""
    with suppress(KeyError):
        return user in names or not set(map(_gid_of, names)).isdisjoint(
            os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
        )
    return False


def unknown_kind(name: str) -> str | None:
    """For a name that this host does not know: "user", or with a % in front, "group"."""
    kind, find = ("group", grp.getgrnam) if name.startswith("%") else ("user", pwd.getpwnam)
    with suppress(KeyError, ValueError):
        find(name.removeprefix("%"))
        return None
    return kind


def _gid_of(name: str) -> int | None:
    with suppress(KeyError, ValueError):
        return grp.getgrnam(name[1:]).gr_gid if name.startswith("%") else None
    return None
