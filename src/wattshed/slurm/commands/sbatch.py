"""`sbatch`: queue a script."""

import os
import time
from itertools import pairwise

from wattshed.client.code import submit_drafts
from wattshed.client.connection import Connection
from wattshed.config.home import Home
from wattshed.config.jobs.options import Fields
from wattshed.config.jobs.output_file import read_output
from wattshed.config.values import packed
from wattshed.model.deadlines import format_near, from_iso
from wattshed.model.errors import BadInputError, located
from wattshed.model.jobs.output_paths import stored_path
from wattshed.slurm import grammars
from wattshed.slurm.getopt import Given, not_built
from wattshed.slurm.inside import NO_INDEX, own_name
from wattshed.slurm.main import remark, warn
from wattshed.slurm.request.draft import draft_job, overridden
from wattshed.slurm.request.options import SBATCH, SBATCH_VARIABLES, check_values
from wattshed.slurm.request.script import directives_of, read_script


def sbatch(words: list[str]) -> int:
    typed, operands = SBATCH.read(words)
    if operands[:1] == [":"]:
        raise not_built('heterogeneous jobs (":")')
    script, name = _script(typed, operands)
    directed, own = directives_of(script) if "wrap" not in typed else ({}, {})
    given = overridden(overridden({"job-name": name} | directed, _from_variables()), typed)
    given["job-name"] = given["job-name"] or name
    check_values(given)
    indices, cap = grammars.value_of(given, "array", grammars.array) or ([], None)
    plan: Fields = {"input": given.get("input"), "variables": _array_variables(indices)}
    connection = Connection(Home(), warn)
    drafter, draft = draft_job(connection, given, own, _shown(typed, operands), plan, script)
    draft |= {"append": given.get("open-mode") == "append"} | ({"max_running": cap} if cap else {})
    tasks = _tasks(given, draft, indices)
    _check_streams(tasks[0], operands[:1])
    jobs = submit_drafts(connection, drafter, [("", tasks)], "test-only" in given, "hold" in given)
    if "test-only" in given:
        remark("sbatch: the job would be accepted. Nothing was queued.")
        return 0
    first = jobs[0]["id"]
    if "parsable" in given or "quiet" not in given:
        print(first if "parsable" in given else f"Submitted batch job {first}", flush=True)
    # Some clients read both streams as one.
    ends_s = [from_iso(job["eta"]) for job in jobs if job["eta"]]
    if os.isatty(2) and "quiet" not in given and len(ends_s) == len(jobs):
        remark(f"wattshed: it should end at about {format_near(max(ends_s), time.time())}")
    if "wait" not in given:
        return 0
    connection.ask("wait", jobs=[f"{first}-{jobs[-1]['id']}"])
    failed = (job for job in connection.ask("find", ids=[first]) if job["state"] != "done")
    return max((1 if job["signal"] else job["exit_code"] or 1 for job in failed), default=0)


def _script(typed: Given, operands: list[str]) -> tuple[str, str]:
    """Its text, and the name that its job has by default."""
    if "wrap" in typed:
        if operands:
            raise BadInputError('--wrap takes the whole command, in quotes: --wrap "python a.py"')
        return f"#!/bin/sh\n{typed['wrap']}\n", "wrap"
    if not operands:
        return read_script(None), "sbatch"
    path = operands[0]
    if "/" not in path and not os.path.exists(path):
        import shutil

        path = shutil.which(path, os.R_OK) or path
    return read_script(path), os.path.basename(path)


def _from_variables() -> Given:
    values = {name: os.environ.get(f"SBATCH_{end}") for end, name in SBATCH_VARIABLES.items()}
    return {name: value for name, value in values.items() if value}


def _array_variables(indices: list[int]) -> dict[str, str]:
    if not indices:
        return {}
    steps = {later - earlier for earlier, later in pairwise(indices)}
    step = steps.pop() if len(steps) == 1 else 1
    values = {"COUNT": len(indices), "MIN": indices[0], "MAX": indices[-1], "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


def _shown(typed: Given, operands: list[str]) -> list[str]:
    """What the queue is told that it runs, to find its code and its earlier runs by."""
    if "wrap" in typed:
        return ["-c", typed["wrap"]]
    folder, name = os.path.split(operands[0] if operands else "/dev/stdin")
    # A launcher's temporary script has no useful name, and its folder holds no code.
    is_temporary = name[0] == "." or folder in ("/dev", "/dev/fd", "/tmp", os.environ.get("TMPDIR"))
    return ["-", *operands[1:]] if is_temporary else operands


def _streams(given: Given, draft: Fields, index: int | None) -> Fields:
    output = given.get("output") or ("slurm-%j.out" if index is None else "slurm-%A_%a.out")
    values = {"a": NO_INDEX if index is None else index, "x": draft["name"]}
    values |= {"u": own_name(), "n": 0, "t": 0, "s": "batch"}

    def path_of(text: str) -> str:
        text = os.devnull if text.lower() == "none" else os.path.expanduser(text)
        return stored_path(
            os.path.join(draft["directory"].replace("%", "%%"), packed(text)), values
        )

    return {"output": path_of(output), "error": path_of(given.get("error") or output)}


def _check_streams(draft: Fields, script: list[str]) -> None:
    command = ["sh", *(packed(os.path.abspath(each)) for each in script)]
    for field in ("output", "error"):
        with located(f"--{field}"):  # In Slurm, a `$` in a path is a character like any other.
            read_output(draft[field].replace("$", "_"), b"/", command, makes_folders=True)


def _tasks(given: Given, draft: Fields, indices: list[int]) -> list[Fields]:
    """With `aftercorr`, a task waits for those of its index, and for any that have none."""
    same: dict[int | None, list[str]] = {}
    for index, id in draft.pop("after_same", ()):
        same.setdefault(index if indices else None, []).append(id)
    after = [*draft.get("after", ()), *same.pop(None, ())]
    return [
        draft | _streams(given, draft, i) | {"index": i, "after": [*after, *same.get(i, ())]}
        for i in [*indices, *([] if indices else [None])]
    ]
