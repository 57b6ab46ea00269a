"""What a client has answered so far, so that no server gets more releases from it than the plan has."""

from dataclasses import dataclass

from fedsketch.errors import FedsketchError
from fedsketch.privacy.plan import Plan


@dataclass
class Answered:
    round: int = -1  # the latest that it has answered or given up; it answers only later ones
    stages: int = 0  # a bit for each stage

    def has_stage(self, index: int) -> bool:
        return bool(self.stages >> index & 1)

    def require_new_round(self, plan: Plan, round: int) -> None:
        if not self.round < round < plan.rounds:
            raise FedsketchError(f"a client answers no round twice and none beyond the plan, as {round + 1} is")

    def enter_stage(self, plan: Plan, index: int, next_round: int) -> None:
        """`next_round` is the first round of training that the server may still ask for.

        A stage is answered again only for rounds that are given up and would have cost as much. So every attempt has a
        later `next_round`, and no two share a mask.
        """
        price = plan.rounds_to_repeat(index) if self.has_stage(index) else None
        if self.has_stage(index) and (price is None or not self.round + price < next_round <= plan.rounds):
            raise FedsketchError(f"a client answers no stage twice, as {plan.stages[index].name!r} would be")
        self.round, self.stages = max(self.round, min(next_round, plan.rounds) - 1), self.stages | 1 << index
