"""What must hold. It is checked against the hosts' truth or the disk, whenever it could break."""

from collections import Counter, defaultdict
from itertools import combinations

from tests.faults.hosts import CPUS
from wattshed.model.jobs.attempt import AttemptKey
from wattshed.model.machines.device import OUTSIDER

KEPT = "an acknowledged job is never lost"
ONCE = "an attempt starts at most once, and never after its end is on record"
STATUS = "an exit status is the true one, and never changes"
DEVICES = "no device is over-committed"
KNOBS = "every changed knob has its original on record"
DRAINS = "when faults stop, the queue drains"
RESTORED = "when faults stop, every knob is back"
ORDER = "a job starts only after those that it waits for, and never after its cancel"
BLAME = "a job fails only through a fault of its own"
LIMITS = "no start passes a user's quota, a group's cap or a host's memory"
SETTLES = "no job is preempted over and over"
SICK = "a card that is known to be sick takes no job, and uses up no retry"
STRAYS = "a stray is known as ours, gets no new neighbour, and leaves another user's GPU"
INTENT = "an order to leave or return is on disk before it is sent"
RESTORE = "no restore is tried on a card that has another process"
RESERVED = "a reserved card is one reservation's, and is given or promised only to its jobs"
YIELDS = "what fills the time before a reservation can end or yield, and is told to in time"
_MOST_PREEMPTIONS = 8
_MOST_FREE_CRASHES = 5


class Broken(AssertionError):
    def __init__(self, invariant, how):
        super().__init__(f"{invariant}: {how}")
        self.invariant = invariant


def require(holds, invariant, *how):
    if not holds:
        raise Broken(invariant, " ".join(map(str, how)))


class Watch:
    def __init__(self, world):
        self._world = world
        self.exit_codes = {}
        # Attempts whose program failed, ran out of time or lost its GPU.
        self.at_fault = set()
        # By job: its number of attempts when its cancel was acknowledged as being on disk.
        self.cancelled = {}
        self.acknowledged = set()
        self._ended = set()
        self._endings = defaultdict(set)
        self._outcomes = {}
        self._launches = set()
        self._preemptions = Counter()
        self._placements = {}
        self._crashed_on_sick_card = {}
        self._moves = {}
        self._reservations = ()
        self._unpinned = set()

    def after_event(self):
        """A job is with the daemon, or its end is on disk."""
        if daemon := self._world.daemon:
            for id in self.acknowledged - self._ended - daemon.state.jobs.keys():
                require(id in daemon.outbox.unsaved, KEPT, "job", id, "is nowhere")

    def stored(self, jobs):
        for job in jobs:
            (self._ended.add if job.ended else self._ended.discard)(job.id)
            if job.ended:
                self._endings[job.id].add(job.state)
            if job.state == "failed":
                require(job.key in self.at_fault, BLAME, job.key, job.reason)
            excused = [
                self._crashed_on_sick_card.get(AttemptKey(job.id, each.number), False)
                for each in job.attempts
                if each.outcome
            ]
            charged = len(excused) - min(sum(excused), _MOST_FREE_CRASHES)
            require(job.retries_used <= charged, SICK, job.key, "has used", job.retries_used)
            for attempt in job.attempts:
                self._check_outcome(AttemptKey(job.id, attempt.number), attempt)
        for job in jobs:
            if job.live_attempt:
                self._moves[job.key] = job.live_attempt.moves
                self._check_order(job)

    def exiting(self, state, event):
        """The daemon is about to hear of an end, perhaps not for the first time."""
        job = state.jobs.get(event.key.job)
        if job and job.live_attempt and job.key == event.key and event.key not in self._outcomes:
            outcome = event.outcome
            crashed = outcome.exit_code and not (outcome.stopped or outcome.cause)
            is_excused = crashed and job.needs.nodes == 1 and _sick_cards(state, job)
            self._crashed_on_sick_card[event.key] = bool(is_excused)

    def decided(self, state, ids, now_s):
        """The jobs that one plan started or resumed, in order. They are counted afresh."""
        running = [job for job in state.jobs.values() if job.live_attempt and job.id not in ids]
        for job in map(state.jobs.get, ids):
            running.append(job)
            require(not _sick_cards(state, job), SICK, job.key, "is on", *_sick_cards(state, job))
            self._check_reserved(job, job.live_attempt.devices, now_s)
            self._check_filler(state, job, now_s)
            own = [each for each in running if each.user == job.user and each.id in state.running]
            quotas, gpus = self._world.settings.quotas, sum(map(_gpus, own))
            most = quotas.by_user and job.needs.gpus and quotas.by_user[job.user].max_gpus
            require(gpus <= (most or gpus), LIMITS, job.user, "holds", gpus)
            count = sum(each.spec.group == job.spec.group for each in own)
            require(count <= (job.spec.max_running or count), LIMITS, job.spec.group, "has", count)
            for node in _nodes(job):
                taken = sum(each.needs.mem_bytes for each in running if node in _nodes(each))
                fits = taken <= state.fleet.nodes[node].memory_bytes
                require(fits or not job.needs.mem_bytes, LIMITS, node, "lacks memory for", job.key)

    def sent(self, start):
        require(start.key not in self._outcomes, ONCE, start.key, "is sent to", start.node)

    def steered(self, adjust):
        require(adjust.move <= self._moves.get(adjust.key, adjust.move), INTENT, adjust.key)

    def restoring(self, attempt):
        others = [each.key for each in attempt.cards[0].users]
        require(not others, RESTORE, attempt.key, "comes back beside", *others)

    def moved(self, attempt):
        """A job with no GPU comes back to any CPU slots, so those are only counted."""
        working = (each for each in attempt.host.processes if not (each.cards or each.is_frozen))
        slots = sum(len(each.order.devices) for each in working)
        require(slots <= CPUS, DEVICES, attempt.host.name, "has", slots, "CPU slots in use")
        if not attempt.cards:
            self._unpinned.add(attempt.key)

    def reserved(self, reservations):
        self._reservations = reservations
        for one, other in combinations(reservations, 2):
            at_once = max(one.from_s, other.from_s) < min(one.until_s, other.until_s)
            require(not (at_once and set(one.devices) & set(other.devices)), RESERVED, one, other)

    def handled(self, state, now_s):
        """After each event that the daemon has had."""
        for reservation in (each for each in state.reservations if now_s < each.until_s):
            cards = filter(state.cluster.devices.get, reservation.devices)
            for job in (state.jobs[id] for card in cards for id in state.jobs_on(card)):
                spec, attempt = job.spec, job.live_attempt
                early_s = spec.effective_grace_s * (spec.restartable and not spec.time_limit_s)
                if spec.reservation != reservation.name and now_s >= reservation.from_s - early_s:
                    is_told = attempt.stopping or attempt.absence
                    require(is_told, YIELDS, job.key, "stays on in", reservation)

    def foretold(self, state, forecast):
        for slot in (each for each in forecast.slots if each.start_s is not None):
            self._check_reserved(state.jobs[slot.job], slot.devices, slot.start_s)

    def launched(self, attempt):
        key, host, order = attempt.key, attempt.host, attempt.order
        require((host.name, key) not in self._launches, ONCE, key, "again on", host.name)
        self._launches.add((host.name, key))
        nodes = self._placements.setdefault(key, order.nodes)
        require(nodes == order.nodes, ONCE, key, "on", nodes, "and on", order.nodes)
        for other in _supervised(host):
            is_there = other.is_seen and other.stray_on in attempt.cards
            require(not is_there, STRAYS, key, "starts beside", other.key)
        for device in order.devices:
            present = (e for e in host.processes if not (e.is_frozen or e.key in self._unpinned))
            users = [each for each in present if device in each.order.devices]
            most = 2 if all(each.order.may_share for each in users) else 1
            require(len(users) <= most, DEVICES, device, "has", *(each.key for each in users))

    def looked(self, stray):
        for other in _supervised(stray.host):
            if (
                stray.stray_on in other.cards
                and other.order.claimant.uid != stray.order.claimant.uid
            ):
                require(stray.stopped, STRAYS, stray.key, "goes on beside", other.key)

    def described(self, card, occupant):
        """Only a job that has lost its supervisor may pass for an outsider."""
        if (occupant or "").startswith(OUTSIDER):
            orphans = len(card.host.processes) - len(_supervised(card.host))
            require(orphans, STRAYS, card.id, "is", occupant)

    def knob(self, card):
        on_record = card.lease.found["limit_w"] if card.lease else card.limit_w
        require(on_record == card.found_w, KNOBS, card.id, "would go back to", on_record)

    def at_rest(self):
        world = self._world
        state = world.daemon.state
        require(not state.jobs, DRAINS, "left:", *((j.id, j.state) for j in state.jobs.values()))
        require(not world.store.live_jobs(), DRAINS, "the disk still has live jobs")
        counts = state.holder, [*state.records()], +state.running_in_group, +state.fair_share.held
        require(not any(counts), DRAINS, "still counted:", counts)
        stored = world.store.jobs(self.acknowledged)
        require(len(stored) == len(self.acknowledged), KEPT, "some are not on disk")
        self.stored(stored)
        for host in world.hosts.values():
            if host.is_on:
                left = [*host.folders, *(each.key for each in host.processes)]
                require(not left, DRAINS, host.name, "still has", *left)
            for card in host.cards:
                back = card.limit_w == card.found_w and not card.lease
                require(back, RESTORED, card.id, "is at", card.limit_w)

    def _check_outcome(self, key, attempt):
        outcome = attempt.outcome
        if key in self._outcomes:
            require(outcome == self._outcomes[key], STATUS, key, self._outcomes[key], "->", outcome)
        elif outcome:
            self._outcomes[key] = outcome
            self._preemptions[key.job] += outcome.stopped == "preempt"
            require(self._preemptions[key.job] <= _MOST_PREEMPTIONS, SETTLES, key)
            codes = [self.exit_codes.get((share.node, key)) for share in attempt.placement]
            if outcome.cause == "lost":  # No host here ever drops a record unasked.
                require("lost its record" not in outcome.detail, STATUS, key, outcome.detail)
            else:
                true = set(codes) == {0} if outcome.succeeded else outcome.exit_code in codes
                require(true, STATUS, key, "exited with", codes, "and is stored as", outcome)

    def _check_reserved(self, job, cards, at_s):
        for each in self._reservations:
            if each.from_s <= at_s < each.until_s and set(cards) & set(each.devices):
                require(job.spec.reservation == each.name, RESERVED, job.key, "is in", each)

    def _check_filler(self, state, job, now_s):
        spec, cards = job.spec, set(job.live_attempt.devices)
        may_suspend = self._world.may_suspend and _gpus(job) == 1
        has_way_out = spec.restartable or spec.time_limit_s or spec.reservation or may_suspend
        for each in self._reservations:
            if now_s < each.from_s and cards & set(each.devices) and not has_way_out:
                require(state.demands.of(job).profile, YIELDS, job.key, "starts before", each)

    def _check_order(self, job):
        most = self.cancelled.get(job.id)
        require(most is None or len(job.attempts) <= most, ORDER, job.key, "was cancelled")
        for id in job.after:
            require("done" in self._endings[id], ORDER, job.key, "needed", id, self._endings[id])
        for id in job.after_any:
            require(self._endings[id], ORDER, job.key, "did not wait for", id)


def _supervised(host):
    return [each for each in host.processes if each.supervisor == "running"]


def _sick_cards(state, job):
    cards = filter(None, map(state.cluster.devices.get, job.live_attempt.devices))
    return [card.id for card in cards if card.sickness or card.id in state.fleet.health.quarantined]


def _gpus(job):
    return job.needs.gpus * job.needs.nodes


def _nodes(job):
    return [share.node for share in job.live_attempt.live_shares]
