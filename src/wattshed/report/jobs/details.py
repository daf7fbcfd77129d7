"""All about one job, for `show`."""

from __future__ import annotations

import shlex

from wattshed.model.deadlines import from_iso
from wattshed.model.text import counted
from wattshed.model.units import (
    format_duration,
    format_energy,
    format_power,
    format_share,
    format_size,
)
from wattshed.report.jobs.phrases import (
    BASES,
    code_note,
    deadline_verdict,
    format_devices,
    format_full,
    format_place,
    format_progress,
    format_sharing,
    format_state,
    format_when,
    marked_energy,
)
from wattshed.report.table import render_fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from wattshed.model import views

_PROGRESS = {
    "file": "its progress file",
    "pattern": "its --progress pattern",
    "bar": "its progress bar",
    "epochs": "its epochs",
    "steps": "its steps",
    "eta": "the time left that it prints",
    "lines": "the lines that it prints",
}


def job_details(job: views.JobDetail) -> str:
    attempts = job["attempts"]
    last = attempts[-1] if attempts else None
    peak_bytes = last["peak_gpu_memory_bytes"] if last else None
    fields = [
        ("job", f"{job['id']}  {job['name']}"),
        ("group", job["group"]),
        ("state", format_state(job)),
        *(("warning", each["text"]) for each in job["warnings"]),
        ("exit code", None if job["exit_code"] is None else str(job["exit_code"])),
        ("command", job["command"] and shlex.join(job["command"])),
        ("directory", job["directory"]),
        ("asks for", _request(job)),
        ("after", ", ".join(map(str, [*job["after"], *job["after_any"]]))),
        ("if these fail", ", ".join(map(str, job["after_failure"]))),
        ("not before", format_full(job["begin"])),
        ("devices", job["node"] and format_place(job)),
        ("address", job["address"]),
        ("submitted", f"{format_full(job['submitted_at'])} by {job['user']}"),
        ("started", format_full(job["started_at"])),
        ("should start", format_full(job["expected_start"])),
        ("progress", _progress(job) if job["state"] in ("running", "paused") else None),
        ("stopped at", job["state"] == "suspended" and format_progress(job, "")),
        ("GPU use", _use(job)),
        ("ended", format_full(job["ended_at"])),
        ("should end", None if job["ended_at"] else format_end(job)),
        ("deadline", job["deadline"] and f"{format_full(job['deadline'])}{deadline_remark(job)}"),
        ("run time", job["seconds"] and format_duration(job["seconds"])),
        ("suspended", last and last["suspensions"] and counted(last["suspensions"], "time")),
        ("not suspended", last and last["suspend_fault"]),
        ("power limit", job["limit_w"] and format_power(job["limit_w"])),
        ("clock ceiling", job["clock_ceiling_mhz"] and f"{job['clock_ceiling_mhz']} MHz"),
        ("limit not set", last and last["limit_fault"]),
        ("clock left alone", last and last["clock_fault"]),
        ("sharing", format_sharing(job)),
        ("saved", _saving(job)),
        ("energy", _energy_parts(job) if attempts else None),
        ("memory", job["peak_memory_bytes"] and f"{format_size(job['peak_memory_bytes'])} at most"),
        ("GPU memory", peak_bytes and f"{format_size(peak_bytes)} at most"),
        ("occupancy", last and last["occupancy"] and f"{last['occupancy']:.0%} of its GPU's warps"),
        ("git", _git(job["git"])),
        ("git at start", last and last["git"] != job["git"] and _git(last["git"])),
        ("code", code_note(job)),
        ("log", None if job["interactive"] else job["log_path"]),
    ]
    earlier = [(f"attempt {each['attempt']}", _attempt(each)) for each in attempts]
    return render_fields([*fields, *(earlier if len(attempts) > 1 else [])])


def _use(job: views.JobView) -> str | None:
    if job["gpu_utilization"] is None:
        return None
    unused = f", unused for {format_duration(job['idle_s'])}" if job["idle_s"] else ""
    return format_share(job["gpu_utilization"]) + unused


def _energy_parts(job: views.JobView) -> str:
    gpu = "GPU", job["gpu_energy_j"], job["energy_source"]["gpu"]
    cpu = "CPU", job["cpu_energy_j"], job["energy_source"]["cpu"]
    parts = [
        f"{part} {format_energy(energy_j)} ({source})" if source else f"{part} unknown"
        for part, energy_j, source in ((gpu, cpu) if job["gpus"] else (cpu,))
    ]
    total = f"{format_energy(job['energy_j'])}: " if job["gpu_energy_j"] is not None else ""
    return total + ", ".join(parts)


def _progress(job: views.JobDetail) -> str:
    if job["progress_source"] is None:
        return "unknown"
    total = f" of {job['steps_total']:,.10g}" if job["steps_total"] else ""
    counted_by = f"{job['steps_done']:,.10g}{total}, from {_PROGRESS[job['progress_source']]}"
    return f"{format_progress(job, 'unknown')} ({counted_by})"


def deadline_remark(job: views.JobView) -> str:
    """To follow the deadline: whether it was met or is at risk, and how likely it is to be met."""
    if job["deadline_met"] is not None:
        return f" ({deadline_verdict(job)})"
    remark = f" ({deadline_verdict(job)})" if job["late_s"] else ""
    if job["deadline_chance"] is not None:
        remark += f"; about {min(max(job['deadline_chance'], 0.01), 0.99):.0%} likely to be met"
    return remark


def format_end(job: views.JobDetail, names_basis: bool = True) -> str:
    if not (job["eta_range"] and job["estimate_source"]):
        return "unknown"
    near_s = from_iso(job["eta"] or job["eta_range"][0])
    early, late = (format_when(each, near_s) for each in job["eta_range"])
    basis = f", from {BASES[job['estimate_source']]}" * names_basis
    if not job["eta"]:
        if job["state"] == "queued" and job["estimate_source"] != "guess":
            basis = ", by a guess of its wait"
        return f"unknown (probably {format_full(job['eta_range'][0])} to {late}{basis})"
    return f"{format_full(job['eta'])} (estimated {early} to {late}{basis})"


def _saving(job: views.JobView) -> str | None:
    if job["saved_j"] is None or not job["gpu_energy_j"]:
        return None
    share = job["saved_j"] / (job["saved_j"] + job["gpu_energy_j"])
    saved = f"{format_energy(job['saved_j'])} ({share:.0%})"
    return f"{saved} against its cards as found, estimated from its own run"


def _request(job: views.JobDetail) -> str:
    parts = [
        job["gpus"] and counted(job["gpus"], "GPU"),
        job["gpu_types"] and " or ".join(job["gpu_types"]),
        job["gpu_mem_bytes"] and f"{format_size(job['gpu_mem_bytes'])} of GPU memory",
        job["cpus"] and counted(job["cpus"], "CPU"),
        job["mem_bytes"] and f"{format_size(job['mem_bytes'])} of memory",
        job["node_count"] > 1 and f"on each of {job['node_count']} nodes",
        job["priority"] and f"priority {job['priority']}",
        job["time_limit_s"] and f"a time limit of {format_duration(job['time_limit_s'])}",
        job["reservation"] and f"the reservation {job['reservation']}",
        job["retries"] and f"retries: {job['retries']}",
        job["restartable"] and "restartable",
    ]
    return ", ".join(str(part) for part in parts if part)


def _attempt(attempt: views.AttemptView) -> str:
    code = attempt["exit_code"]
    ending = (
        attempt["stopped"] or attempt["cause"] or ("running" if code is None else f"exit {code}")
    )
    used = f"{format_duration(attempt['seconds'])}, {marked_energy(attempt)}"
    return f"{format_devices(attempt)}, {used}, {ending.replace('_', ' ')}"


def _git(git: views.GitView | None) -> str | None:
    if git is None:
        return None
    branch = f" on {git['branch']}" if git["branch"] else ""
    changes = f", with uncommitted changes ({git['changes']})" if git["changes"] else ""
    return f"{(git['commit'] or 'no commit')[:12]}{branch}{changes}"
