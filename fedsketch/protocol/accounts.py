"""Which ledger pays for which of a process's clients. The operator names them, and the server has no say."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.privacy.ledger import Ledger
from fedsketch.privacy.plan import Plan


class Accounts:
    """`path` is one ledger for all that the process holds, or a folder with NAME.ledger for each client."""

    def __init__(self, path: Path, plan: Plan, held: Sequence[int], name_of: Callable[[int], str]) -> None:
        self._plan = plan
        self._paths = dict.fromkeys(held, path)
        if path.is_dir():
            files = {file.stem: file for file in path.glob("*.ledger")}
            if missing := [name for name in map(name_of, held) if name not in files]:
                raise FedsketchError(f"{path} holds no {missing[0]}.ledger: make it with fedsketch ledger")
            self._paths = {client: files[name_of(client)] for client in held}
        self._ledgers = {file: Ledger(file) for file in set(self._paths.values())}
        if len(self._ledgers) < len(held) and any(ledger.terms.unit == "client" for ledger in self._ledgers.values()):
            raise FedsketchError("a ledger whose unit is the client cannot be shared by several: give each its own")

    def require_room(self, round: int) -> None:
        """Refuses a run whose remaining rounds do not fit. A sampled client takes its turns while they fit."""
        plan = self._plan
        members = plan.schedule.largest if plan.noise == "shared" else plan.clients
        for ledger in self._ledgers.values():
            ledger.require_room(ledger.release_of(plan, members, 1 if plan.has_cohorts else plan.rounds - round))

    def charge(self, clients: Sequence[int], members: int) -> list[int]:
        """Those that could pay for a round. Clients hold different examples, so a ledger that they share pays once."""
        ledgers = (self._ledgers[file] for file in {self._paths[client] for client in clients})
        paid = {ledger.path for ledger in ledgers if ledger.charge(ledger.release_of(self._plan, members))}
        return [client for client in clients if self._paths[client] in paid]
