"""What each address answers. Only `/` and `/metrics` are public; the page alone reads the rest."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from http import HTTPStatus
from importlib.resources import files
from typing import Final, NamedTuple, TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from wattshed.model.errors import BadInputError
from wattshed.model.machines.type_names import short_type
from wattshed.model.measurements.history import History
from wattshed.model.views import PlanView, ReservationView
from wattshed.report.board import STARTED, Board, by_node, power_of
from wattshed.report.cache import Cached, Latest
from wattshed.report.feed import Feed
from wattshed.web.jobs import Jobs, job_view, results_view, whole_number
from wattshed.web.metrics import metrics_of
from wattshed.web.past import PERIODS_S, Past

Query = Mapping[str, str]
T = TypeVar("T")

_WAIT_S = 2.0
_SCRAPE_WAIT_S = 8.0
_PAST_EVERY_S = 1.0
_MOST_SLOTS = 4000
_MOST_TYPED = 200
_RESERVATIONS_EVERY_S = 3.0
_SLOT_KEYS: Final = (
    "job",
    "name",
    "state",
    "devices",
    "start",
    "end",
    "limit_w",
    "deadline",
    "beside",
)
# Each script may use what those before it define.
_SCRIPTS = ("dom", "units", "devices", "jobs", "plan", "energy", "panel", "log", "main")


class Reply(NamedTuple):
    body: bytes
    content_type: str
    status: HTTPStatus = HTTPStatus.OK


def refusal(status: HTTPStatus, message: str) -> Reply:
    return Reply(f"{message}\n".encode(), "text/plain; charset=utf-8", status)


class Document:
    """The page as one document, so that nothing has to be served without the token."""

    def __init__(self) -> None:
        folder = files("wattshed.web") / "page"
        style = (folder / "style.css").read_text("utf-8")
        script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
        self.version = sha256((style + script).encode()).hexdigest()[:16]
        # Trusted types make the browser itself refuse any string that would become markup.
        self.policy = (
            f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
            "connect-src 'self' http://*.localhost:*; img-src data:; base-uri 'none'; "
            "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
            "trusted-types 'none'"
        )
        html = (folder / "index.html").read_text("utf-8")
        html = html.replace("{style}", style).replace("{script}", script)
        self._before, _, self._after = html.encode().partition(b"{first}")

    def holding(self, first: object) -> Reply:
        """The page with its first data inside, so that it never opens blank."""
        data = msgspec.json.encode(first).replace(b"<", rb"\u003c")
        return Reply(self._before + data + self._after, "text/html; charset=utf-8")


class Routes:
    def __init__(self, feed: Feed, history: Callable[[float, float | None], History]) -> None:
        self.document = Document()
        self._feed = feed
        self._jobs = Jobs(feed.ask, feed.tail)
        self._reservations = Cached(lambda: feed.ask("reservations"), _RESERVATIONS_EVERY_S)
        self._past = Past(history)
        self._periods = {
            name: Cached(partial(self._past.view, period_s), _PAST_EVERY_S)
            for name, period_s in PERIODS_S.items()
        }
        self._unreachable: set[str] = set()
        self._routes: dict[str, Callable[[Query], Reply]] = {
            "/": lambda query: self.document.holding(self._board()),
            "/metrics": self._metrics,
            "/data/board": lambda query: _json(self._board()),
            "/data/plan": lambda query: _json(_view_of(self._feed.plan(_WAIT_S), _plan_view)),
            "/data/past": self._period,
            "/data/jobs": self._search,
            "/data/job": self._job,
            "/data/results": self._results,
            "/data/log": self._log,
        }

    def answer(self, path: str, query: Query) -> Reply:
        if (route := self._routes.get(path)) is None:
            return refusal(HTTPStatus.NOT_FOUND, "There is only / and /metrics.")
        try:
            return route(query)
        except BadInputError as error:
            return refusal(HTTPStatus.BAD_REQUEST, str(error))

    def send_to(self, name: str, path: str) -> Reply:
        """For a request under another name. The page holds no data, and moves itself."""
        if path == "/":
            return self.document.holding({"move_to": name})
        return refusal(HTTPStatus.MISDIRECTED_REQUEST, "Open / again.")

    def _metrics(self, query: Query) -> Reply:
        board, fault = self._feed.board(_SCRAPE_WAIT_S)
        return Reply(metrics_of(None if fault else board), CONTENT_TYPE_PLAIN_0_0_4)

    def _board(self) -> dict[str, object]:
        latest = self._feed.board(_WAIT_S)
        if latest.value:
            gone = {each["id"] for each in latest.value.devices if each["state"] == "unreachable"}
            if self._unreachable - gone:
                self._past.forget()
            self._unreachable = gone
        about = {"user": self._feed.user, "version": self.document.version}
        reserved = self._reservations.latest(0.0 if latest.fault else _WAIT_S).value or []
        return _view_of(latest, partial(_board_view, reservations=reserved)) | about

    def _period(self, query: Query) -> Reply:
        if cached := self._periods.get(query.get("period", "")):
            return _json(_view_of(cached.latest(_WAIT_S)))
        return refusal(HTTPStatus.BAD_REQUEST, f"period is one of {', '.join(PERIODS_S)}.")

    def _search(self, query: Query) -> Reply:
        words = (query.get(name, "")[:_MOST_TYPED] for name in ("search", "user", "node", "kind"))
        page = whole_number({"page": "1", **query}, "page")
        return _json(_view_of(self._jobs.search(*words, page).latest(_WAIT_S)))

    def _job(self, query: Query) -> Reply:
        return _json(_view_of(self._jobs.panel(whole_number(query, "job")).latest(_WAIT_S)))

    def _log(self, query: Query) -> Reply:
        return _json(_view_of(self._feed.log(whole_number(query, "job"), _WAIT_S)))

    def _results(self, query: Query) -> Reply:
        latest = self._jobs.results(query.get("group", "")).latest(_WAIT_S)
        return _json(_view_of(latest, partial(results_view, sort=query.get("sort", ""))))


def _json(value: object) -> Reply:
    return Reply(msgspec.json.encode(value), "application/json")


def _view_of(latest: Latest[T], view: Callable[[T], object] = lambda it: it) -> dict[str, object]:
    return {"value": None if latest.value is None else view(latest.value), "fault": latest.fault}


def _board_view(board: Board, reservations: list[ReservationView]) -> dict[str, object]:
    nodes = []
    for name, own in by_node(board.devices).items():
        power_w, limit_w = power_of(own)
        devices = [{**device, "type": short_type(device["type"])} for device in own]
        nodes.append({"name": name, "power_w": power_w, "limit_w": limit_w, "devices": devices})
    jobs = [job_view(job) for job in board.jobs if job["state"] in STARTED]
    totals = msgspec.structs.asdict(board)
    del totals["devices"]
    return totals | {"nodes": nodes, "jobs": jobs, "reservations": reservations}


def _plan_view(plan: PlanView) -> dict[str, object]:
    timed = [slot for slot in plan["slots"] if slot["start"]][:_MOST_SLOTS]
    return {
        "at": plan["at"],
        "slots": [{key: slot[key] for key in _SLOT_KEYS} for slot in timed],
        "left_out": len(plan["slots"]) - len(timed) + len(plan["unplanned"]),
    }


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
