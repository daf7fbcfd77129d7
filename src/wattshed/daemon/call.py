"""One request being served: who asks, and what they should be told besides the answer."""

from dataclasses import dataclass, field

from wattshed.daemon.engine import Engine


@dataclass
class Call:
    engine: Engine
    user: str
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def commit(self) -> None:
        """Put a change on disk before it is acknowledged, or say that it is not there."""
        self.engine.flush()
        if fault := self.engine.store_fault:
            self.warnings.append(f"this is in force, but a crash would undo it: {fault}.")
