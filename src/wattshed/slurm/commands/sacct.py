"""`sacct`: jobs past and present, with their joules."""

import os
import re
import time
from collections.abc import Callable

from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.model.deadlines import from_iso
from wattshed.model.text import printable, quoted
from wattshed.slurm.commands.jobs import Job, filtered, find_jobs, find_named, folded, split_ids
from wattshed.slurm.getopt import Given, Options, no_operands, not_built
from wattshed.slurm.grammars import instant_s, spell_duration, spell_memory, value_of
from wattshed.slurm.inside import own_name
from wattshed.slurm.main import warn
from wattshed.slurm.request.draft import CLUSTER

_OPTIONS = Options(
    """A,account|accounts= X,allocations a,allusers L,allclusters b,brief M,clusters= delimiter=
    E,endtime= o,format|fields= e,helpformat j,jobs= name= n,noheader N,nodelist= p,parsable
    P,parsable2 r,partition= q,qos= S,starttime= s,state= u,user|uid= W,wckey|wckeys= array
    D,duplicates noconvert local units= v,verbose""",
    "l,long json yaml T,truncate c,completion B,batch-script env-vars g,gid= f,file=",
    lists=("jobs", "format"),
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"


def _label(name: str) -> Callable[[Job], object]:
    return lambda job: job.labels.get(name, "")


def _joules(job: Job) -> object:
    return "" if job.view["energy_j"] is None else round(job.view["energy_j"])


def _cpu_time(job: Job) -> str:
    cpu_s = job.view["cpu_s"] or 0.0
    whole = spell_duration(cpu_s)
    return f"{whole[3:]}.{int(cpu_s % 1 * 1000):03}" if 0 < cpu_s < 3600 else whole


# Each field's width, which is negative if it is set to the left, and its value.
_FIELDS: dict[str, tuple[int, Callable[[Job], object]]] = {
    "JobID": (-12, lambda job: job.id_text),
    "JobIDRaw": (-12, lambda job: job.id),
    "JobName": (10, lambda job: job.name),
    "User": (9, lambda job: job.user),
    "Cluster": (10, lambda job: CLUSTER),
    "Partition": (10, _label("partition")),
    "Account": (10, _label("account")),
    "QOS": (10, _label("qos")),
    "WCKey": (10, _label("wckey")),
    "Comment": (14, _label("comment")),
    "State": (10, lambda job: job.state),
    "Reason": (22, lambda job: job.reason),
    "ExitCode": (8, lambda job: job.exit_text),
    "DerivedExitCode": (15, lambda job: job.exit_text),
    "NodeList": (15, lambda job: job.node_list or "None assigned"),
    "AllocCPUS": (10, lambda job: job.cpus),
    "NCPUS": (10, lambda job: job.cpus),
    "ReqCPUS": (8, lambda job: job.cpus),
    "NNodes": (8, lambda job: job.view["node_count"]),
    "AllocNodes": (10, lambda job: len(job.view["nodes"])),
    "NTasks": (8, _label("ntasks")),
    "ReqMem": (10, lambda job: spell_memory(job.view["mem_bytes"] or 0)),
    "ReqTRES": (10, Job.resources),
    "AllocTRES": (10, lambda job: job.resources() if job.view["nodes"] else ""),
    "Submit": (19, lambda job: job.moment("submitted_at")),
    "Eligible": (19, lambda job: job.moment("begin", "submitted_at")),
    "Start": (19, lambda job: job.moment("started_at", unknown="Unknown")),
    "End": (19, lambda job: job.moment("ended_at", unknown="Unknown")),
    "Elapsed": (10, lambda job: spell_duration(job.seconds)),
    "ElapsedRaw": (10, lambda job: int(job.seconds)),
    "Timelimit": (10, Job.limit),
    "CPUTime": (10, lambda job: spell_duration(int(job.seconds) * job.cpus)),
    "CPUTimeRAW": (10, lambda job: int(job.seconds) * job.cpus),
    "TotalCPU": (10, _cpu_time),
    "ConsumedEnergy": (14, _joules),
    "ConsumedEnergyRaw": (17, _joules),
    "Priority": (10, lambda job: job.view["priority"]),
    "WorkDir": (20, lambda job: job.view["directory"] or ""),
    # Slurm has these for steps alone, and leaves them empty on a job's own line.
    **dict.fromkeys(("MaxRSS", "AveRSS", "MaxVMSize", "AveCPU"), (10, lambda job: "")),
}


def sacct(words: list[str]) -> None:
    given, operands = _OPTIONS.read(words, mixed=True)
    no_operands(operands)
    if "helpformat" in given:
        return print(*_FIELDS, sep="\n")
    default = "JobID,State,ExitCode" if "brief" in given else os.environ.get("SACCT_FORMAT")
    text = given.get("format") or default or _DEFAULT
    text = ",".join(_FIELDS) if text.upper() == "ALL" else text
    widths = [_column(part) for part in re.split(r"[, ]+", text) if part]
    jobs = _select(given)
    if "array" not in given and "JobIDRaw" not in dict(widths):
        jobs = folded(jobs)
    rows = [[printable(str(_FIELDS[name][1](job))) for name, _ in widths] for job in jobs]
    is_parsable = "parsable" in given or "parsable2" in given
    if "noheader" not in given:
        rules = [] if is_parsable else [["-" * abs(width) for _, width in widths]]
        rows[:0] = [[name if is_parsable else name[: abs(w) or None] for name, w in widths], *rules]
    delimiter = given.get("delimiter", "|")
    for row in rows:
        if is_parsable:
            print(delimiter.join(row) + delimiter * ("parsable2" not in given))
        else:
            print("".join(_cell(text, width) for text, (_, width) in zip(row, widths, strict=True)))
    return None


def _column(text: str) -> tuple[str, int]:
    """A name may be cut short."""
    match = re.fullmatch(r"(\w+)(?:%(-?[0-9]{1,4}))?", text)
    names = [name for name in _FIELDS if match and name.lower().startswith(match[1].lower())]
    if not match or not names:
        raise not_built(f"field {quoted(text)}", "See: sacct --helpformat")
    name = min(names, key=len)
    return name, int(match[2] or _FIELDS[name][0])


def _cell(text: str, width: int) -> str:
    text = text[: abs(width) - 1] + "+" if 0 < abs(width) < len(text) else text
    return (text.rjust(width) if width > 0 else text.ljust(-width)) + " "


def _select(given: Given) -> list[Job]:
    """Without ids, it is your own jobs since midnight. Root sees everyone's."""
    since_s = value_of(given, "starttime", lambda text: instant_s(text, ahead=False))
    until_s = value_of(given, "endtime", lambda text: instant_s(text, ahead=False)) or time.time()
    connection = Connection(Home(), warn)
    if "jobs" in given:
        ids = [id for id in split_ids(given["jobs"]) if "." not in id]  # No step is recorded.
        jobs = find_named(connection, ids, strict=False)
    else:
        jobs = find_jobs(connection, instant_s("today") if since_s is None else since_s)
        given = given if "allusers" in given or os.getuid() == 0 else {"user": own_name()} | given
    return [
        job
        for job in filtered(jobs, given)
        if from_iso(job.view["submitted_at"]) <= until_s + 1
        and not (job.ended and from_iso(job.view["ended_at"] or "") < (since_s or 0))
    ]
