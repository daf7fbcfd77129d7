"""What a live view asks the daemon, and how often. Nothing is asked while nobody looks."""

import os
from collections.abc import Callable
from functools import lru_cache, partial

from msgspec.structs import replace

from wattshed.host.identity import user_name
from wattshed.model.answers import Ask
from wattshed.model.text import printable
from wattshed.model.views import PlanView
from wattshed.report.board import MOST_WAITING, WAITING, Board, read_board
from wattshed.report.cache import Cached, Latest

LOG_BYTES = 64 << 10
_BOARD_EVERY_S = 1.5
_PLAN_EVERY_S = 5.0
_LOG_EVERY_S = 0.8
_MOST_LOGS = 32


class Feed:
    """`ask` puts a request to the daemon. `tail` gives up to so many bytes of a job's log."""

    def __init__(self, ask: Ask, tail: Callable[[int, int], bytes]) -> None:
        self.user = user_name(os.geteuid())
        self.ask = ask
        self.tail = tail
        self._board = Cached(partial(read_board, ask), _BOARD_EVERY_S)
        self._plan = Cached(lambda: ask("plan"), _PLAN_EVERY_S)
        self._own_waiting = Cached(
            lambda: ask("list", mine=True, states=WAITING, most_waiting=MOST_WAITING), _PLAN_EVERY_S
        )
        self._log_of = lru_cache(_MOST_LOGS)(
            lambda job: Cached(partial(self._read_log, job), _LOG_EVERY_S)
        )

    def board(self, wait_s: float = 0.0, *, mine: bool = False) -> Latest[Board]:
        """With `mine`, it lists the user's own jobs too, however far back in the queue."""
        board, fault = self._board.latest(wait_s)
        if board is None or not mine or not board.unlisted:
            return Latest(board, fault)
        listed = {job["id"] for job in board.jobs}
        own = self._own_waiting.latest(wait_s).value or []
        jobs = [*board.jobs, *(job for job in own if job["id"] not in listed)]
        return Latest(replace(board, jobs=sorted(jobs, key=lambda j: bool(j["ended_at"]))), fault)

    def plan(self, wait_s: float = 0.0) -> Latest[PlanView]:
        return self._plan.latest(wait_s)

    def log(self, job: int, wait_s: float = 0.0) -> Latest[list[str]]:
        """The last lines, safe to show."""
        return self._log_of(job).latest(wait_s)

    def _read_log(self, job: int) -> list[str]:
        data = self.tail(job, LOG_BYTES)
        lines = data.decode(errors="replace").removesuffix("\n").split("\n") if data else []
        if len(data) >= LOG_BYTES and len(lines) > 1:
            del lines[0]  # It was cut somewhere in its middle.
        return [printable(line.removesuffix("\r").expandtabs()) for line in lines]
