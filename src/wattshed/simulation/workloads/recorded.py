"""From runs that really happened, each on one type of GPU, to jobs that could run on any."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from wattshed.model.errors import BadInputError
from wattshed.model.machines.gpu_specs import GpuSpec, find_gpu
from wattshed.model.profile import Point, Profile
from wattshed.model.text import counted, printable, quoted
from wattshed.model.workload import WorkloadJob
from wattshed.simulation.workloads.cluster import assume_cluster, scale_to
from wattshed.simulation.workloads.trace import MAX_DEVICES, Trace

UNTYPED = "GPU"
NO_GPU = "Left out: {} that held no GPU."
_PREDICTED = "Speed and watts on other types follow the job's own prediction for {}."
_BUSY_SHARE_OF_RATED = 0.75
IDLE_SHARE_OF_RATED = 0.12


class PastRun(Struct, frozen=True):
    """Times are Unix times. `power_w` is the mean draw of each GPU.

    `alone_s` is how long a run that shared its GPU would have taken alone. A run that is
    `requeued` waits for the one before it of the same name.
    """

    place: str
    name: str
    user: str | None
    type: str
    gpus: int
    submitted_at_s: float
    started_at_s: float
    seconds: float
    deadline_s: float | None = None
    power_w: float | None = None
    alone_s: float | None = None
    requeued: bool = False
    prediction: Profile | None = None


class Period(Struct, frozen=True):
    since_s: float | None = None
    until_s: float | None = None

    def holds(self, instant_s: float) -> bool:
        return (self.since_s is None or instant_s >= self.since_s) and (
            self.until_s is None or instant_s < self.until_s
        )


def trace_of(runs: list[PastRun], assumptions: Iterable[str]) -> Trace:
    """Time 0 is the first submission, and idle draw counts until the last run really ended."""
    trace = Trace(recorded=True, assumptions=list(assumptions))
    if not runs:
        raise BadInputError(" ".join(["it has no job to simulate.", *trace.assumptions]))
    zero_s = min(run.submitted_at_s for run in runs)
    uses: Counter[str] = Counter()
    latest: dict[str, tuple[str, ...]] = {}
    for run in sorted(runs, key=lambda run: run.submitted_at_s):
        uses[run.name] += 1
        name = run.name if uses[run.name] == 1 else f"{run.name} #{uses[run.name]}"
        job = WorkloadJob(
            name,
            name,
            run.alone_s or run.seconds,
            run.gpus,
            run.submitted_at_s - zero_s,
            None if run.deadline_s is None else max(run.deadline_s - zero_s, 0.0),
            user=run.user,
            after=latest.get(run.name, ()) if run.requeued else (),
        )
        latest[run.name] = (name,)
        if run.prediction:
            trace.predictions[name] = run.prediction
        trace.add(run.place, job, {run.type: (Point(1.0, power_w=run.power_w),)})
    trace.horizon_s = max(0.0, *(run.started_at_s + run.seconds - zero_s for run in runs))
    return trace


def remarks_on(jobs: Mapping[str, Collection[object]]) -> list[str]:
    """Each sentence that is about some jobs, with their count in place of its braces."""
    return [text.format(counted(len(some), "job")) for text, some in jobs.items() if some]


def assume_devices(trace: Trace, runs: list[PastRun]) -> None:
    sizes = {name: _peak([run for run in runs if run.type == name]) for name in trace.types}
    if sum(sizes.values()) > MAX_DEVICES:
        raise BadInputError(f"its jobs held more GPUs at once than the limit of {MAX_DEVICES:,}.")
    assume_cluster(trace, sizes, "the most that the jobs held at once")


def fill_in(trace: Trace) -> None:
    """Once the devices are known, give every job a speed and a draw on each of their types."""
    types = list(dict.fromkeys(device.type for device in trace.devices))
    if types:
        _retype_unscalable_runs(trace, types)
    specs = {name: spec for name in types if (spec := find_gpu(name))}
    _follow_predictions(trace, specs)
    for name, spec in specs.items():
        scale_to(trace, name, spec)
    rated_w = {name: spec.tdp_w for name, spec in specs.items()}
    _assume_draw(trace, {name: w * _BUSY_SHARE_OF_RATED for name, w in rated_w.items()})
    _assume_idle_draw(trace, {name: w * IDLE_SHARE_OF_RATED for name, w in rated_w.items()})
    trace.assumptions.append(
        "A record does not say how a job responds to a power limit, so none is simulated."
    )


def _follow_predictions(trace: Trace, specs: Mapping[str, GpuSpec]) -> None:
    """The recorded time stands, and the prediction says how other types compare with its own."""
    followed = set()
    for job, prediction in trace.predictions.items():
        curves = trace.profiles[job]
        ((ran_on, (real, *_)),) = curves.items()
        predicted = {find_gpu(name): curve.points[0] for name, curve in prediction.curves.items()}
        predicted.pop(None, None)
        for name, spec in specs.items():
            own, other = predicted.get(find_gpu(ran_on)), predicted.get(spec)
            if own and other and name != ran_on:
                power_w = other.power_w
                if real.power_w and own.power_w and power_w:
                    power_w = min(power_w * real.power_w / own.power_w, spec.tdp_w)
                curves[name] = (Point(real.speed * other.speed / own.speed, power_w=power_w),)
                followed.add(job)
    trace.assumptions += remarks_on({_PREDICTED: followed})


def _peak(runs: list[PastRun]) -> int:
    changes = [(run.started_at_s, run.gpus) for run in runs]
    changes += [(run.started_at_s + run.seconds, -run.gpus) for run in runs]
    return max(accumulate(change for _, change in sorted(changes)))


def _retype_unscalable_runs(trace: Trace, types: list[str]) -> None:
    """A run on a type that is neither in the cluster nor in the specifications cannot be scaled."""
    unscalable: dict[str, list[int]] = {}
    can_scale = any(map(find_gpu, types))
    for index, job in enumerate(trace.jobs):
        ((name, _),) = trace.profiles[job.profile].items()
        if name not in types and not (can_scale and find_gpu(name)):
            unscalable.setdefault(name, []).append(index)
            trace.profiles[job.profile] = {types[0]: (Point(1.0),)}
    for name, indices in unscalable.items():
        unknown = "is not recorded" if name == UNTYPED else f"{quoted(name)} cannot be scaled"
        trace.assumptions.append(
            f"The GPU type {unknown} for {counted(len(indices), 'job')}, from "
            f"{trace.places[indices[0]]} on. The recorded time is taken as that on "
            f"{printable(types[0])}."
        )


def _assume_draw(trace: Trace, draws_w: dict[str, float]) -> None:
    jobs, used_w = set(), {}
    for job, curves in trace.profiles.items():
        for name, power_w in draws_w.items():
            if name in curves and curves[name][0].power_w is None:
                curves[name] = (replace(curves[name][0], power_w=power_w),)
                used_w[name] = power_w
                jobs.add(job)
    if jobs:
        trace.assumptions.append(
            f"Power was not recorded for {counted(len(jobs), 'job')}, and is assumed to be "
            f"{_BUSY_SHARE_OF_RATED:.0%} of the GPU's rated power: {_listed(used_w)}."
        )


def _assume_idle_draw(trace: Trace, draws_w: dict[str, float]) -> None:
    used_w = {}
    for index, device in enumerate(trace.devices):
        if device.idle_w is None and device.type in draws_w:
            trace.devices[index] = replace(device, idle_w=draws_w[device.type])
            used_w[device.type] = draws_w[device.type]
    if used_w:
        trace.assumptions.append(
            f"Idle draw is assumed to be {IDLE_SHARE_OF_RATED:.0%} of the rated power: "
            f"{_listed(used_w)}."
        )


def _listed(draws_w: dict[str, float]) -> str:
    return ", ".join(f"{power_w:.0f} W on {printable(name)}" for name, power_w in draws_w.items())
