"""`squeue`: the jobs that have not ended, or have only just."""

import os
import time

from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.slurm.commands.columns import Field, Format, sorted_by
from wattshed.slurm.commands.jobs import (
    MIN_JOB_AGE_S,
    STATES,
    Job,
    filtered,
    find_jobs,
    find_named,
    folded,
    split_ids,
)
from wattshed.slurm.getopt import Options
from wattshed.slurm.grammars import spell_duration, spell_memory
from wattshed.slurm.main import warn

_OPTIONS = Options(
    """A,account= a,all r,array M,clusters= o,format= O,Format= j,jobs=? job= l,long me n,name=
    h,noheader w,nodelist= p,partition= q,qos= R,reservation= S,sort= start t,state|states=
    u,user|users= only-job-state local noconvert hide v,verbose""",
    "i,iterate= json yaml s,steps=? L,licenses= P,priority",
)
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_NULL = "(null)"


def _gres(job: Job) -> str:
    kind = "".join(f":{each}" for each in job.view["gpu_types"][:1])
    return f"gres:gpu{kind}:{job.view['gpus']}" if job.view["gpus"] else "N/A"


def _memory(job: Job) -> str:
    return job.labels.get("mem-per-cpu") or spell_memory(job.view["mem_bytes"] or 0)


def _where(job: Job) -> str:
    return f"({job.reason})" if job.state in ("PENDING", "FAILED", "TIMEOUT") else job.node_list


FIELDS: list[Field[Job]] = [
    Field("i", "jobarrayid", "JOBID", lambda job: job.id_text),
    Field("A", "jobid", "JOBID", lambda job: job.id),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda job: job.array_id),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda job: job.task_text or "N/A"),
    Field("j", "name", "NAME", lambda job: job.name),
    Field("u", "username", "USER", lambda job: job.user),
    Field("P", "partition", "PARTITION", lambda job: job.labels["partition"]),
    Field("a", "account", "ACCOUNT", lambda job: job.labels.get("account", _NULL)),
    Field("q", "qos", "QOS", lambda job: job.labels.get("qos", _NULL)),
    Field("k", "comment", "COMMENT", lambda job: job.labels.get("comment", _NULL)),
    Field("w", "wckey", "WCKEY", lambda job: job.labels.get("wckey", _NULL)),
    Field("v", "reservation", "RESERVATION", lambda job: job.labels.get("reservation", _NULL)),
    Field("t", "statecompact", "ST", lambda job: STATES[job.state]),
    Field("T", "state", "STATE", lambda job: job.state),
    Field("r", "reason", "REASON", lambda job: job.reason),
    Field("R", "reasonlist", "NODELIST(REASON)", _where),
    Field("N", "nodelist", "NODELIST", lambda job: job.node_list),
    Field("B", "batchhost", "EXEC_HOST", lambda job: job.view["node"] or "n/a"),
    Field("Y", "schednodes", "SCHEDNODES", lambda job: _NULL),
    Field("f", "feature", "FEATURES", lambda job: _NULL),
    Field("M", "timeused", "TIME", lambda job: spell_duration(job.seconds, short=True)),
    Field("l", "timelimit", "TIME_LIMIT", lambda job: job.limit(short=True)),
    Field("L", "timeleft", "TIME_LEFT", lambda job: job.limit(short=True, less_s=job.seconds)),
    Field("V", "submittime", "SUBMIT_TIME", lambda job: job.moment("submitted_at")),
    Field("S", "starttime", "START_TIME", lambda job: job.moment("started_at", "expected_start")),
    Field("e", "endtime", "END_TIME", lambda job: job.moment("ended_at", "eta")),
    Field("D", "numnodes", "NODES", lambda job: job.view["node_count"]),
    Field("C", "numcpus", "CPUS", lambda job: job.cpus),
    Field("c", "mincpus", "MIN_CPUS", lambda job: job.view["cpus"] or 1),
    Field("m", "minmemory", "MIN_MEMORY", _memory),
    Field("b", "tres-per-node", "TRES_PER_NODE", _gres),
    Field("Q", "prioritylong", "PRIORITY", lambda job: job.view["priority"]),
    Field("p", "priority", "PRIORITY", lambda job: job.view["priority"]),
    Field("y", "nice", "NICE", lambda job: -job.view["priority"]),
    Field("E", "dependency", "DEPENDENCY", lambda job: job.dependency or _NULL),
    Field("Z", "workdir", "WORK_DIR", lambda job: job.view["directory"] or _NULL),
    Field("o", "command", "COMMAND", lambda job: job.command or _NULL),
    Field("", "gres", "TRES_PER_NODE", _gres),
    Field("", "tres-alloc", "TRES_ALLOC", Job.resources),
    Field("", "numtasks", "TASKS", lambda job: job.labels.get("ntasks", 1)),
    Field("", "stdout", "STDOUT", lambda job: job.view["output"] or job.view["log_path"] or _NULL),
    Field("", "stderr", "STDERR", lambda job: job.view["error"] or job.view["log_path"] or _NULL),
]


def squeue(words: list[str]) -> None:
    given, operands = _OPTIONS.read(words, mixed=True)
    default = _START if "start" in given else _LONG if "long" in given else None
    short = given.get("format", default or os.environ.get("SQUEUE_FORMAT"))
    long = given.get("Format", None if short else os.environ.get("SQUEUE_FORMAT2"))
    layout = Format(FIELDS, long or short or _DEFAULT, is_long=bool(long))
    connection = Connection(Home(), warn)
    if ids := split_ids(given.get("jobs", ""), given.get("job", ""), *operands):
        jobs = find_named(connection, ids, strict=len(ids) == 1)
    else:
        jobs = find_jobs(connection, time.time() - MIN_JOB_AGE_S if "state" in given else None)
    jobs = filtered(jobs, {"state": "PD" if "start" in given else "PD,R,CG"} | given)
    rows = sorted_by(FIELDS, given.get("sort", "t"), jobs if "array" in given else folded(jobs))
    if "noheader" not in given:
        print(*[time.ctime()] * ("long" in given), layout.header(), sep="\n")
    for job in rows:
        print(layout.line(job))
