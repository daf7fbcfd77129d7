"""The daemon's part in notifications: a new job's events, and deadlines at risk."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from msgspec.structs import replace

from wattshed.control import events
from wattshed.daemon.api.context import Call
from wattshed.daemon.api.jobs.forecast import Forecast
from wattshed.daemon.engine import Engine
from wattshed.model.deadlines import format_time
from wattshed.model.errors import MissingExtraError
from wattshed.model.jobs.job import Job
from wattshed.model.jobs.notices import URLS_VARIABLE
from wattshed.model.units import format_duration
from wattshed.node.agent.orders import notify_urls

WATCH_EVERY_S = 30.0


def choose_events(call: Call, jobs: Sequence[Job], environment: Mapping[str, str]) -> None:
    """Give new jobs the default events, and none if nothing could be sent."""
    submitted = {URLS_VARIABLE: environment.get(URLS_VARIABLE, "")}
    addressed = {
        job.id
        for job in jobs
        if notify_urls(call.home, call.settings, submitted | job.spec.variables)
    }
    sending = addressed if addressed and find_spec("apprise") else ()
    if addressed and not sending:
        call.warnings.append(f"nothing will be sent: {MissingExtraError('notify', 'apprise')}")
    elif any(job.spec.notify and job.id not in addressed for job in jobs):
        setting = "" if call.home.system else ", or urls under [notify]"
        call.warnings.append(
            f"nothing will be sent, for want of an address. Set {URLS_VARIABLE}{setting}."
        )
    for job in (job for job in jobs if job.id in sending or job.spec.notify):
        # Whoever has a shell sees it end.
        usual = (e for e in call.settings.notify.on if e == "idle" or not job.spec.interactive)
        chosen = tuple(usual) if job.spec.notify is None else job.spec.notify
        job.spec = replace(job.spec, notify=chosen if job.id in sending else None)


def watch_deadlines(engine: Engine) -> None:
    state, forecast, texts = engine.state, Forecast(engine), {}
    for job in state.jobs.unended(state.jobs):
        deadline_s, is_asked = job.spec.deadline_s, "deadline_at_risk" in (job.spec.notify or ())
        if deadline_s is None or not is_asked or job.warned_of_deadline_s == deadline_s:
            continue
        if deadline_s < forecast.now_s:
            texts[job.id] = f"has passed its deadline of {format_time(deadline_s)}"
        elif late_s := forecast.late_s(job):
            texts[job.id] = (
                f"will probably miss its deadline of {format_time(deadline_s)}, by about "
                f"{format_duration(late_s)}. See: wattshed explain {job.id}"
            )
    if texts:
        engine.dispatch(events.DeadlinesAtRisk(forecast.now_s, texts))
