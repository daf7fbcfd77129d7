"""The order in which instructions take effect, which makes a crash at any point harmless."""

from collections.abc import Collection

from wattshed.control.instructions import Action, Adjust, Instruction, RunHook, Save, Start, Stop
from wattshed.model.jobs.attempt import AttemptKey
from wattshed.model.jobs.job import Job


class Outbox:
    """Holds instructions back until the jobs that they rest on are on disk.

    The shell calls `take` with each instruction. Then it saves `unsaved` in one transaction, calls
    `note_saved` if that worked, and in either case carries out what `release` returns.
    """

    def __init__(self, stored: Collection[Job]) -> None:
        self.unsaved: dict[int, Job] = {}
        self._waiting: list[Action] = []
        # By job: its live attempt, as the disk has it, and that one's moves.
        self._on_disk = {job.id: job.key for job in stored if job.live_attempt}
        self._moves = {job.id: each.moves for job in stored if (each := job.live_attempt)}

    def take(self, instruction: Instruction) -> None:
        if isinstance(instruction, Save):
            self.unsaved[instruction.job.id] = instruction.job
        else:
            self._waiting.append(instruction)

    def note_saved(self) -> None:
        self._drop_overtaken()
        for job in self.unsaved.values():
            if attempt := job.live_attempt:
                self._on_disk[job.id], self._moves[job.id] = job.key, attempt.moves
            else:
                self._moves.pop(job.id, None)
                self._on_disk.pop(job.id, None)
        self.unsaved.clear()

    def release(self) -> list[Action]:
        self._drop_overtaken()
        waiting, self._waiting = self._waiting, []
        released: list[Action] = []
        unstarted: set[tuple[str, AttemptKey]] = set()
        for instruction in waiting:
            if not self.unsaved or self._needs_no_save(instruction, unstarted):
                released.append(instruction)
            elif instruction not in self._waiting[-1:]:
                self._waiting.append(instruction)
                if isinstance(instruction, Start):
                    unstarted.add((instruction.node, instruction.key))
        return released

    def _needs_no_save(self, instruction: Action, unstarted: set[tuple[str, AttemptKey]]) -> bool:
        """So on a full disk, running jobs are still followed, steered and cancelled."""
        if isinstance(instruction, Start):
            return self._on_disk.get(instruction.key.job) == instruction.key
        if isinstance(instruction, Adjust) and instruction.move:
            return self._moves.get(instruction.key.job) == instruction.move
        return (
            isinstance(instruction, Stop | Adjust)
            and (instruction.node, instruction.key) not in unstarted
        )

    def _drop_overtaken(self) -> None:
        """While an order waited, its attempt may have been written off, and its devices taken."""
        self._waiting = list(filter(self._still_stands, self._waiting))

    def _still_stands(self, instruction: Action) -> bool:
        match instruction:
            case Start(node, key) | Adjust(node, key) if job := self.unsaved.get(key.job):
                attempt = job.live_attempt if job.key == key else None
                return attempt is not None and any(s.node == node for s in attempt.live_shares)
            case RunHook(_, key) if job := self.unsaved.get(key.job):
                return instruction.hook in job.hooks
        return True
