"""The order in which instructions take effect, which makes a crash at any point harmless."""

from collections.abc import Iterable

from wattshed.control.instructions import Adjust, Instruction, RunHook, Save, Start, Stop
from wattshed.model.job import AttemptKey, Job


class Outbox:
    """Holds instructions back until the jobs that they rest on are on disk.

    The shell calls `take` with each instruction. Then it saves `unsaved` in one transaction, calls
    `note_saved` if that worked, and in either case carries out what `release` returns.
    """

    def __init__(self, stored: Iterable[Job]) -> None:
        self.unsaved: dict[int, Job] = {}
        self._waiting: list[Instruction] = []
        # By job: its live attempt, as the disk has it.
        self._on_disk = {job.id: job.key for job in stored if job.live_attempt}

    def take(self, instruction: Instruction) -> None:
        if isinstance(instruction, Save):
            self.unsaved[instruction.job.id] = instruction.job
        else:
            self._waiting.append(instruction)

    def note_saved(self) -> None:
        for job in self.unsaved.values():
            if job.live_attempt:
                self._on_disk[job.id] = job.key
            else:
                self._on_disk.pop(job.id, None)
        self.unsaved.clear()

    def release(self) -> list[Instruction]:
        waiting, self._waiting = self._waiting, []
        released: list[Instruction] = []
        unstarted: set[tuple[str, AttemptKey]] = set()
        for instruction in filter(_still_stands, waiting):
            if not self.unsaved or self._needs_no_save(instruction, unstarted):
                released.append(instruction)
            elif instruction not in self._waiting[-1:]:
                self._waiting.append(instruction)
                if isinstance(instruction, Start):
                    unstarted.add((instruction.node, instruction.key))
        return released

    def _needs_no_save(
        self, instruction: Instruction, unstarted: set[tuple[str, AttemptKey]]
    ) -> bool:
        """So on a full disk, running jobs are still followed, steered and cancelled."""
        if isinstance(instruction, Start):
            return self._on_disk.get(instruction.key.job) == instruction.key
        return (
            isinstance(instruction, Stop | Adjust)
            and (instruction.node, instruction.key) not in unstarted
        )


def _still_stands(instruction: Instruction) -> bool:
    """While it waited, its attempt may have been written off, and its devices given to another."""
    match instruction:
        case Start(node, key, job):
            attempt = job.live_attempt if job.key == key else None
            return attempt is not None and any(each.node == node for each in attempt.live_shares)
        case RunHook():
            return instruction.hook in instruction.job.hooks
    return True
