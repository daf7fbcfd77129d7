"""How many tasks and GPUs a job or a step asks for, and how they lie on its nodes."""

import re

from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted
from wattshed.slurm import grammars
from wattshed.slurm.getopt import Given, not_built
from wattshed.slurm.grammars import count, value_of

MEMORIES = ("mem", "mem-per-cpu", "mem-per-gpu")


class Layout:
    """`tasks` has a count for each node. `gpus` is for each node, and None if none are named."""

    def __init__(self, given: Given) -> None:
        per_node = value_of(given, "ntasks-per-node", count)
        total = value_of(given, "ntasks", count)
        # Of a range of nodes, the fewest that hold the tasks.
        least = value_of(given, "nodes", _fewest_nodes) or 1
        nodes = max(least, -(-total // per_node)) if total and per_node else least
        if nodes > least and given.get("nodes", "-").isdigit():
            raise BadInputError(f"{total} tasks do not fit on {least} x {per_node}. Mend --ntasks.")
        self.nodes = nodes = min(nodes, total or nodes)
        self.gpu_type, self.gpus = _gpus_on_a_node(given, nodes)
        if per_gpu := value_of(given, "ntasks-per-gpu", count):
            if total and not self.gpus:
                self.gpus = -(-total // (per_gpu * nodes))
            per_node = per_gpu * (self.gpus or 1)
        self.has_count = bool(total or per_node)
        each, more = divmod(total or (per_node or 1) * nodes, nodes)
        self.tasks = [each + (node < more) for node in range(nodes)]
        self.gpus_per_task = 0
        if per_task := value_of(given, "gpus-per-task", grammars.gpus):
            self.gpu_type, self.gpus_per_task = per_task[0] or self.gpu_type, per_task[1]
            self.gpus = max(self.gpus or 0, self.gpus_per_task * self.tasks[0])
        self.cpus_per_task = value_of(given, "cpus-per-task", count)


def memory_bytes(given: Given, cpus: int, gpus: int) -> int:
    """On a node, or 0 if none is asked for."""
    if len(given.keys() & MEMORIES) > 1:
        raise BadInputError("give only one of --mem, --mem-per-cpu and --mem-per-gpu.")
    sizes = (value_of(given, name, grammars.memory_bytes) or 0 for name in MEMORIES)
    return sum(size * times for size, times in zip(sizes, (1, cpus, gpus), strict=True))


def _fewest_nodes(text: str) -> int:
    fewest, *most = map(count, text.split("-", 1))
    if most and most[0] < fewest:
        raise BadInputError(f"{quoted(text)} ends below its start.")
    return fewest


def _gpus_on_a_node(given: Given, nodes: int) -> tuple[str | None, int | None]:
    asked = {}
    if total := value_of(given, "gpus", grammars.gpus):
        if total[1] % nodes:
            raise not_built("uneven spread of --gpus over nodes", "Use --gpus-per-node.")
        asked["--gpus"] = total[0], total[1] // nodes
    if per_node := value_of(given, "gpus-per-node", grammars.gpus):
        asked["--gpus-per-node"] = per_node
    if gres := _gres(given.get("gres")):
        asked["--gres"] = gres
    types = {kind.lower() for kind, _ in asked.values() if kind}
    counts = {number for _, number in asked.values()}
    if len(types) > 1 or len(counts) > 1:
        raise BadInputError(f"{' and '.join(asked)} ask for different GPUs. Give only one of them.")
    return min(types, default=None), min(counts, default=None)


def _gres(gres: str | None) -> tuple[str | None, int] | None:
    if gres is None:
        return None
    if gres.lower() == "none":
        return None, 0
    if not (match := re.fullmatch(r"(?:gres[:/])?gpu(?::([^,]+))?", gres)):
        raise not_built(f"--gres {quoted(gres)}", 'It has GPUs of one kind, as in "gpu:a100:2".')
    return value_of({"gres": match[1] or "1"}, "gres", grammars.gpus)


def spell_counts(counts: list[int]) -> str:
    """As in "2(x3),1"."""
    times = {each: counts.count(each) for each in counts}
    return ",".join(f"{each}(x{n})" if n > 1 else str(each) for each, n in times.items())
