"""Several models on few GPUs: which replicas start, sleep or stop, and which gives way to which.

The queue places every replica, and stops restartable jobs for it. Only when a replica is still
without devices does one of another model give way.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from wattshed.serve.routing.models import Instance, Model

# Between steps, at rest and while a replica is changing.
PERIOD_S, CHANGING_PERIOD_S = 1.0, 0.2
# How long the queue is given to place a replica by itself.
_PLACEMENT_S = 1.0
# One that has waited this long beside free devices lacks something else, such as host memory.
_STUCK_S = 15.0
# A model in use keeps its devices for this many times what its return costs, up to a bound.
_TURN_RETURNS, _LONGEST_TURN_S = 4.0, 120.0
# No model is in use after this long without a request.
_QUIET_S = 30.0
# A sleeper moves only to devices that are asked for this much less than its own.
_WORTH_A_MOVE = 0.5


class Turns:
    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self._unstuck_at_s = float("-inf")

    def step(self, now_s: float, free: Collection[str]) -> None:
        """Set each instance's goal, and add those that are to start. `free` are idle devices."""
        for model in self.models:
            model.observe(now_s)
        models = sorted(self.models, key=lambda model: model.starved_at_s)
        ahead: list[Instance] = []  # the starved that are sure to get their turn, in order
        for model in models:
            self._scale(model, now_s, ahead)
            if model.is_starved:
                ahead += [e for e in model.instances if e.is_blocked and self._can_get(e, free)]
        self._note_other_jobs(free)
        leaving = (e for e in self._instances() if e.goal != "serve" and e.has_devices)
        coming = {*free, *_devices_of(leaving)}
        for instance in [each for model in models for each in model.instances if each.is_blocked]:
            is_held_back = not _gathered(ahead, before=instance).isdisjoint(_usable(instance))
            if now_s >= instance.since_s + _PLACEMENT_S and not is_held_back:
                self._make_room(instance, now_s, coming)
            coming -= set(sorted(coming & _usable(instance))[: instance.model.device_count])

    def _instances(self) -> list[Instance]:
        return [each for model in self.models for each in model.instances]

    def _note_other_jobs(self, free: Collection[str]) -> None:
        known = {*free, *_devices_of(each for each in self._instances() if each.has_devices)}
        for model in self.models:
            if blocked := [each for each in model.instances if each.is_blocked]:
                model.meets_other_jobs |= any(
                    _usable(each) and len(_usable(each) & known) < model.device_count
                    for each in blocked
                )
            elif not model.placed:
                model.meets_other_jobs = False

    def _scale(self, model: Model, now_s: float, ahead: list[Instance]) -> None:
        contested = {device for each in ahead for device in _usable(each)}
        staying, wanted = model.staying, model.scaler.wanted
        if not (model.is_starved or contested.isdisjoint(model.usable)):
            wanted = min(wanted, model.placed)  # Or the queue could give it what is freed for them.
        for each in staying[wanted:]:
            each.dismiss()
        missing = wanted - len(staying)
        for each in sorted(model.instances, key=lambda each: not each.has_devices):
            is_asleep = each.goal == "sleep" and each.phase == "asleep"
            if missing > 0 and each.goal != "serve" and each.phase == "ready":
                each.goal = each.goal if each.is_committed else "serve"
                missing -= each.goal != "stop"
            elif missing > 0 and is_asleep:
                missing -= 1
                # The queue would put its older job first, and two sleepers could starve a third.
                if contested.isdisjoint(each.devices):
                    each.goal, each.called_at_s = "serve", now_s
                    each.enter("queued", now_s)
            elif is_asleep and now_s > each.since_s + model.sleep_timeout_s:
                each.goal = "stop"
        if now_s >= model.retry_at_s and _gathered(ahead).isdisjoint(model.usable):
            room = model.most - sum(e.has_devices or e.goal != "stop" for e in model.instances)
            model.instances += [Instance(model, now_s, now_s) for _ in range(min(missing, room))]

    def _can_get(self, instance: Instance, free: Collection[str]) -> bool:
        """Whether it could be placed if all that may ever give way did."""
        ours = (e for e in self._others(instance) if e.goal != "serve" or _may_leave(e))
        devices = {*free, *_devices_of(ours)} & _usable(instance)
        return len(devices) >= instance.model.device_count

    def _others(self, instance: Instance) -> list[Instance]:
        return [e for e in self._instances() if e.has_devices and e.model is not instance.model]

    def _make_room(self, instance: Instance, now_s: float, coming: set[str]) -> None:
        model = instance.model
        if not (model.is_starved or model.placed):
            return  # Whoever asked for it has left.
        victims = self._victims(instance, _usable(instance), now_s, coming)
        if instance.has_slept and victims != [] and self._should_move(instance, now_s, coming):
            instance.goal = "stop"
            return
        if victims == [] and model.is_starved:
            victims = self._unstick(instance, now_s)
        for victim in victims or ():
            victim.dismiss()
            victim.is_committed = victim.has_devices
            victim.model.scaler.release(victim.model.placed)
            coming.update(victim.devices if victim.has_devices else ())

    def _victims(
        self, to: Instance, usable: frozenset[str], now_s: float, coming: set[str]
    ) -> list[Instance] | None:
        """Who gives way, those that will be missed least first. None if they are too few."""
        missing, victims = to.model.device_count - len(coming & usable), list[Instance]()
        for each in sorted(self._others(to), key=lambda each: self._cost(each, to, now_s)):
            freed = len(usable.intersection(each.devices))
            left = each.model.placed - sum(other.model is each.model for other in victims)
            if missing > 0 and freed and left > each.model.least and _yields(each, to, now_s):
                victims.append(each)
                missing -= freed
        return victims if missing <= 0 else None

    def _should_move(self, sleeper: Instance, now_s: float, coming: set[str]) -> bool:
        """A sleeper wakes only on its own devices. To have others it must start afresh."""
        model, own = sleeper.model, frozenset(sleeper.devices)
        victims = self._victims(sleeper, model.usable - own, now_s, coming)
        if victims is None or any(_is_in_use(each, now_s) for each in victims):
            return False
        holders = [each for each in self._others(sleeper) if own.intersection(each.devices)]
        if not holders:  # Another job has them, or they are out of service.
            return now_s > sleeper.since_s + model.start_s
        if not all(each.goal != "serve" or _may_leave(each) for each in holders):
            return True
        # The queue may give it any of these.
        there = {*_devices_of(victims), *(coming & model.usable - own)}
        return (
            sleeper.lost_s > model.start_s
            and max(self._rate_on({device}, model) for device in there)
            < self._rate_on(own, model) * _WORTH_A_MOVE
        )

    def _rate_on(self, devices: Collection[str], but: Model) -> float:
        """Of the requests for the other models that are on these, awake or asleep."""
        there = (e for e in self._instances() if any(each in devices for each in e.devices))
        return sum(e.model.rate for e in there if e.goal != "stop" and e.model is not but)

    def _cost(self, victim: Instance, to: Instance, now_s: float) -> tuple[bool, float, bool]:
        """The middle term is how many requests would wait if its devices changed hands."""
        is_spare = _is_spare(victim)
        is_needed = _is_in_use(victim, now_s) and not is_spare
        return is_needed, self._rate_on(victim.devices, to.model) * victim.return_s, not is_spare

    def _unstick(self, instance: Instance, now_s: float) -> list[Instance]:
        """One at a time, and sleepers first, since they hold memory and serve nobody."""
        others = [each for each in self._instances() if each.model is not instance.model]
        is_changing = any(each.goal != "serve" and each.has_devices for each in others)
        if is_changing or now_s < max(instance.since_s, self._unstuck_at_s) + _STUCK_S:
            return []
        asleep = [each for each in others if each.phase == "asleep"]
        awake = [e for e in self._others(instance) if _may_leave(e) and _yields(e, instance, now_s)]
        self._unstuck_at_s = now_s
        return sorted(asleep or awake, key=lambda each: self._cost(each, instance, now_s))[:1]


def _usable(instance: Instance) -> frozenset[str]:
    usable = instance.model.usable
    return usable.intersection(instance.devices) if instance.has_slept else usable


def _gathered(ahead: list[Instance], before: Instance | None = None) -> set[str]:
    """The devices of those that need several at once. Smaller ones could keep them out for ever."""
    earlier = takewhile(lambda each: each is not before, ahead)
    return {device for each in earlier if each.model.device_count > 1 for device in _usable(each)}


def _devices_of(instances: Iterable[Instance]) -> list[str]:
    return [device for each in instances for device in each.devices]


def _may_leave(instance: Instance) -> bool:
    return instance.model.placed > instance.model.least and not instance.is_pinned


def _is_spare(instance: Instance) -> bool:
    return instance in instance.model.staying[1:]


def _turn_s(instance: Instance) -> float:
    return min(_TURN_RETURNS * instance.return_s, _LONGEST_TURN_S)


def _is_in_use(instance: Instance, now_s: float) -> bool:
    """It has requests, or is likely to have one within a turn."""
    model, turn_s = instance.model, _turn_s(instance)
    if model.waiting or instance.replica is None or instance.replica.in_flight:
        return True
    return model.rate * turn_s >= 1 and now_s < model.used_at_s + min(turn_s, _QUIET_S)


def _yields(instance: Instance, to: Instance, now_s: float) -> bool:
    if instance.goal != "serve" or instance.is_pinned:
        return False
    turn_s = _turn_s(instance)
    if not to.model.is_starved:  # It only wants one more.
        return instance.phase == "ready" and now_s > instance.model.used_at_s + turn_s
    if _is_spare(instance):
        return True
    if instance.phase == "starting":  # Whoever asked for it has left, and it may never be ready.
        return now_s > max(instance.since_s, instance.model.used_at_s) + _QUIET_S
    # Under steady traffic the models take turns. One that is soon idle may spare a busy one.
    has_had_its_turn = now_s >= max(instance.since_s + turn_s, to.since_s + turn_s / _TURN_RETURNS)
    return has_had_its_turn or not _is_in_use(instance, now_s)
