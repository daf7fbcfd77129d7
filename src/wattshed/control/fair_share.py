"""How much each user has had, for as long as they have been asking."""

from collections import Counter
from collections.abc import Iterable

from wattshed.model.plan import Holding
from wattshed.model.users import Account, Quotas, Standing


class FairShare:
    """A user who comes starts level with the least served, and one who goes is forgotten.

    So last week's work is not held against anyone, and nobody can save up a claim.
    """

    def __init__(self) -> None:
        self.quotas: Quotas | None = None
        self.held: Counter[Account] = Counter()
        self._served_s: dict[Account, float] = {}

    def charge(self, account: Account, device_s: float) -> None:
        if self.quotas and account in self._served_s:
            self._served_s[account] += device_s / self.quotas.of(account[0]).weight

    def has_quota_for(self, user: str, gpus: int) -> bool:
        most = self.quotas.of(user).max_gpus if self.quotas and gpus else None
        return most is None or self.held[user, True] + gpus <= most

    def standings(
        self, waiting: Iterable[Account], running: Iterable[Holding], now_s: float
    ) -> dict[Account, Standing]:
        if (quotas := self.quotas) is None:
            return {}
        running_s = dict.fromkeys(waiting, 0.0)
        for holding in running:
            account, run_s = holding.demand.account, max(now_s - holding.started_at_s, 0.0)
            device_s = len(holding.devices) * run_s / quotas.of(account[0]).weight
            running_s[account] = running_s.get(account, 0.0) + device_s
        known = {a: self._served_s[a] + s for a, s in running_s.items() if a in self._served_s}
        least_s = {
            on_gpus: min((s for account, s in known.items() if account[1] == on_gpus), default=0.0)
            for on_gpus in (False, True)
        }
        self._served_s = {a: self._served_s.get(a, least_s[a[1]]) for a in running_s}
        return {a: Standing(quotas.of(a[0]), self._served_s[a] + s) for a, s in running_s.items()}
