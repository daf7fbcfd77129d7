"""`scancel`: end jobs, or send them a signal."""

from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.model.errors import BadInputError
from wattshed.model.jobs.signals import read_signal_name
from wattshed.slurm.commands.jobs import filtered, find_jobs, find_named, split_ids
from wattshed.slurm.getopt import Options, not_built
from wattshed.slurm.grammars import value_of
from wattshed.slurm.inside import own_name
from wattshed.slurm.main import remark, warn

_FILTERS = "A,account= me n,name|jobname= p,partition= q,qos= R,reservation= t,state= u,user="
_OPTIONS = Options(
    f"""{_FILTERS} w,nodelist= wckey= b,batch f,full s,signal= Q,quiet M,clusters= ctld H,hurry
    v,verbose""",
    "i,interactive sibling=",
)
_NOT_FILTERS = {"batch", "full", "signal", "quiet", "clusters", "ctld", "hurry", "verbose"}


def scancel(words: list[str]) -> None:
    given, operands = _OPTIONS.read(words, mixed=True)
    name, ids = value_of(given, "signal", read_signal_name), split_ids(*operands)
    if not ids and given.keys() <= _NOT_FILTERS:
        raise BadInputError("name some jobs, as in: scancel 12, or scancel --me")
    if any("." in id for id in ids):
        raise not_built("ids of steps", "Name the whole job.")
    connection = Connection(Home(), warn)
    named = find_named(connection, ids, strict=False) if ids else find_jobs(connection)
    if not ids and "user" not in given and own_name() != "root":
        given["me"] = ""  # An admin who means other users' jobs must say so.
    live = [job for job in named if not job.ended]
    if "partition" in given:  # In a listing, `main` has every job. Here it has only its own.
        wanted = set(given["partition"].split(","))
        live = [job for job in live if not wanted.isdisjoint(job.labels["partition"].split(","))]
    jobs = [str(job.id) for job in filtered(live, given)]
    if not jobs:
        if ids and not named and "quiet" not in given:
            remark(f"scancel: there is no job {' '.join(ids)}.")
    elif name is None or (name == "KILL" and "batch" not in given):
        connection.ask("cancel", jobs=jobs)
    else:
        to = "all" if "full" in given else "command" if "batch" in given else "tasks"
        connection.ask("signal", jobs=jobs, signal={"name": name, "to": to})
