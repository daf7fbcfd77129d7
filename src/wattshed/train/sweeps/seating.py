"""How many trials should take their steps at once, and on which engine: timed on one batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from wattshed.model.text import counted
from wattshed.train.batches import Batch, form
from wattshed.train.engines.base import is_out_of_memory, reason, unless_out_of_memory
from wattshed.train.engines.choice import MIN_GAIN
from wattshed.train.options import Options, Say
from wattshed.train.sweeps.cohort import Cohort
from wattshed.train.sweeps.kinds import grouped, program, storage
from wattshed.train.sweeps.trial import Seat, Trial

_FIRST_WIDTH = 8
_MAX_WIDTH = 64


@dataclass(frozen=True)
class Timing:
    width: int
    engine: str
    step_s: float  # For each trial.
    notes: list[str]


@dataclass(frozen=True)
class Seating:
    options: Options  # Its `learners` is the sweep's `at_once`.
    batch: Batch
    # Whether a trial on its own could take many steps in a row, with its weights in the cache.
    reads_ahead: bool
    say: Say

    def seat(self, trials: Sequence[Trial]) -> None:
        """Give each trial a seat. The timing leaves no trace on them."""
        engine, is_on_gpu = self.options.engine, trials[0].layout.device.type == "cuda"
        may_differ = engine in ("graphs", "loop") or (engine == "auto" and is_on_gpu)
        kinds = grouped(trials, storage if may_differ else program)
        if len(kinds) > 1:
            self.say(
                f"The {len(trials)} trials are of {len(kinds)} kinds, which take turns: their "
                "models or types of optimizer differ."
            )
        for kind in kinds.values():
            needs_graphs = engine == "auto" and may_differ and len(grouped(kind, program)) > 1
            self._seat_kind(kind, "graphs" if needs_graphs else engine)

    @property
    def _most(self) -> int:
        # In float16 a cohort has one loss scale, and a trial's overflow would lower it for all.
        if self.options.mixed_precision == "fp16":
            return 1
        return _MAX_WIDTH if self.options.learners == "auto" else self.options.learners

    def _seat_kind(self, trials: Sequence[Trial], engine: str) -> None:
        alone = self._time(trials[:1], "loop" if engine in ("vectorised", "compiled") else engine)
        if math.isinf(alone.step_s):
            alone = self._time(trials[:1], "loop")
        best = self._best(trials, engine, alone)
        width = best.width
        if best.engine == "loop" and not self.reads_ahead:
            width = self._most  # They take turns at every batch, which is cheaper in one cohort.
        count = math.ceil(len(trials) / width)
        seat = Seat(0, best.engine, repr(form(self.batch)), alone.step_s, best.step_s)
        for place, trial in enumerate(trials):
            trial.seat = replace(seat, cohort=trials[place % count].number)
        if len(trials) > 1:
            speed = f"{alone.step_s / best.step_s:.2f} times the speed of one after another"
            how = "one after another" if best is alone else f"{best.width} at once, at {speed}"
            self.say(f"{counted(len(trials), 'trial')} on the {best.engine} engine: {how}.")

    def _best(self, trials: Sequence[Trial], engine: str, alone: Timing) -> Timing:
        """Double the width while that pays. If the first does not, halve it until one does."""
        is_free = self.options.learners == self.options.engine == "auto"
        most = 1 if engine == "loop" else min(len(trials), self._most)
        width = min(most, _FIRST_WIDTH) if is_free else most
        best, refusal = alone, None
        while width > 1:
            timing = unless_out_of_memory(partial(self._time, trials[:width], engine))
            if timing is not None and self._pays(timing, best, must_be_faster=is_free):
                best = timing
                if refusal is not None or width == most:
                    break
                width = min(2 * width, most)
            elif best is alone:
                refusal = refusal or (timing.notes[:1] if timing else [])
                width //= 2
            else:
                break
        for note in refusal if best is alone and refusal else ():
            self.say(note)
        return best

    def _pays(self, timing: Timing, best: Timing, *, must_be_faster: bool) -> bool:
        if timing.engine == "loop":
            return False
        has_beaten_enough = not must_be_faster or (best.width == 1 and not self.reads_ahead)
        return has_beaten_enough or timing.step_s * MIN_GAIN < best.step_s

    def _time(self, trials: Sequence[Trial], engine: str) -> Timing:
        cohort = Cohort(trials, Seat(0, engine, "", 0, 0), self.say)
        batches = [self.batch] * len(trials)
        notes = cohort.choose_engine(batches)
        chosen, round_s = cohort.engine or cohort.loop, math.inf
        if len(trials) == 1 or chosen is not cohort.loop:
            # One trial's step is short, and is the yardstick for all.
            repeats = range(3 if len(trials) == 1 else 1)
            try:
                with cohort.dry_run():
                    round_s = min(cohort.round_s(chosen, batches) for _ in repeats)
            except Exception as error:  # A trial can diverge as it is timed, and its loss raise.
                if chosen is cohort.loop or is_out_of_memory(error):
                    raise
                notes = [f"The {chosen.name} engine is not used: {reason(error)}."]
                chosen = cohort.loop
        # A refusal is worth telling. A speed is told once it is known against the trial alone.
        notes = [note for note in notes if "Using it" not in note]
        return Timing(len(trials), chosen.name, round_s / len(trials), notes)
