"""A service's jobs in the queue. Every method blocks on the queue's socket."""

import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import get_args

from wattshed.client.code import submit_drafts
from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.config.jobs.drafts import Drafter
from wattshed.model.errors import BadInputError, WattshedError, located
from wattshed.model.jobs.job import ENDED_STATES, State
from wattshed.model.views import DeviceView, JobView, ServiceView
from wattshed.serve.addresses import KEY_VARIABLE
from wattshed.serve.gateway.learned import digest
from wattshed.serve.gateway.service_file import Managed

_UNFINISHED = [state for state in get_args(State) if state not in ENDED_STATES]
# Where vLLM, llama.cpp and our own server look. In a command, `ps` would show it.
_KEY_VARIABLES = "VLLM_API_KEY", "LLAMA_API_KEY", KEY_VARIABLE


class ServiceJobs:
    """Their groups' names are all the state there is, so a gateway finds them after a crash.

    Each is serve-FILE-WHO-WHAT: a digest of the user, host and file, then one of a table's options.
    """

    def __init__(self, path: str, tables: Sequence[Managed]) -> None:
        who = digest(os.geteuid(), socket.gethostname(), os.path.realpath(path))
        stem = re.sub(r"\W+", "_", os.path.splitext(os.path.basename(path))[0])[:40]
        self._prefix = f"serve-{stem}-{who[:8]}-"
        self._connection = Connection(Home())
        self.groups: list[str] = []  # one for each table
        self._batches = {}
        for number, table in enumerate(tables, start=1):
            drafter, keys = Drafter(), [table.api_key] if table.api_key else []
            drafter.environment |= {name: key for name in _KEY_VARIABLES for key in keys}
            what = digest(table.command, table.other_keys, os.getcwd(), *keys)[:4]
            group = self._prefix + what + (digest(table.models)[:8] if table.models else "")
            name = table.models[0].rpartition("/")[2] if table.models else ""
            options = {"name": name or stem, **table.other_keys, "group": group, "service": True}
            with located(place := f"{path}: managed" + f" {number}" * (len(tables) > 1)):
                self._batches[group] = drafter, [(place, drafter.draft(table.command, options))]
            self.groups.append(group)
        # An abstract socket's name is free again when its holder dies, however that happens.
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(f"\0wattshed-serve-{digest(who, self._connection.home.path)}")
        except OSError:
            self._claim.close()
            raise WattshedError(f"another gateway is already serving {path}.") from None

    def check(self) -> None:
        """Refuse now what the queue would refuse at the first request."""
        for batch in self._batches.values():
            submit_drafts(self._connection, *batch, dry_run=True)

    def start(self, group: str) -> int:
        return submit_drafts(self._connection, *self._batches[group])[0]["id"]

    def find(self) -> list[JobView]:
        """Its unfinished jobs, with those of an older service file."""
        views = self._connection.ask("list", mine=True, all=True, states=_UNFINISHED)
        return [view for view in views if (view["group"] or "").startswith(self._prefix)]

    def look(self, ids: list[int]) -> tuple[list[ServiceView], list[DeviceView]]:
        """These jobs, and every device."""
        views = self._connection.ask("services", jobs=[str(each) for each in ids])
        return views, self._connection.ask("devices", all=True)

    def order(self, op: str, job: int, **fields: object) -> None:
        with suppress(BadInputError):  # It has ended since, which the next look shows.
            self._connection.ask_unchecked(op, jobs=[str(job)], **fields)

    def cancel_all(self) -> list[int]:
        """Returns those that had not ended."""
        ids = [view["id"] for view in self.find()]
        for each in ids:
            self.order("cancel", each)
        return ids

    def close(self) -> None:
        self._claim.close()
