"""How much each user has had, for as long as they have been asking."""

from collections import Counter
from collections.abc import Callable, Iterable

from wattshed.control.events import Configured
from wattshed.model.jobs.users import Account, Quotas, Standing
from wattshed.model.plan import Holding


class FairShare:
    """A user who comes starts level with the least served, and one who goes is forgotten.

    So last week's work is not held against anyone, and nobody can save up a claim.
    """

    def __init__(self, settings: Callable[[], Configured]) -> None:
        self._settings = settings
        self.held: Counter[Account] = Counter()
        self._served_s: dict[Account, float] = {}

    @property
    def quotas(self) -> Quotas | None:
        settings = self._settings()
        return settings.quotas if settings.users_take_turns else None

    def charge(self, account: Account, device_s: float) -> None:
        if self.quotas and account in self._served_s:
            self._served_s[account] += device_s / self.quotas.of(account[0]).weight

    def has_quota_for(self, user: str, gpus: int) -> bool:
        most = self.quotas.of(user).max_gpus if self.quotas and gpus else None
        return most is None or self.held[user, True] + gpus <= most

    def enrol(self, waiting: Iterable[Account], running: Iterable[Holding], now_s: float) -> None:
        """Keep accounts for those who now have jobs, and for nobody else."""
        active = dict.fromkeys([*waiting, *+self.held]) if self.quotas else {}
        if active.keys() == self._served_s.keys():
            return
        known = {
            a: each.served_s for a, each in self.standings(running, now_s).items() if a in active
        }
        least_s = {
            on_gpus: min((s for account, s in known.items() if account[1] == on_gpus), default=0.0)
            for on_gpus in (False, True)
        }
        self._served_s = {a: self._served_s.get(a, least_s[a[1]]) for a in active}

    def standings(self, running: Iterable[Holding], now_s: float) -> dict[Account, Standing]:
        if (quotas := self.quotas) is None:
            return {}
        served_s = dict(self._served_s)
        for holding in running:
            if (account := holding.demand.account) in served_s:
                device_s = len(holding.devices) * max(now_s - holding.started_at_s, 0.0)
                served_s[account] += device_s / quotas.of(account[0]).weight
        return {account: Standing(quotas.of(account[0]), s) for account, s in served_s.items()}
