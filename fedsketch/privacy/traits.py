"""What a method declares about its workers, and the noise modes that this leaves sound.

Server noise and shared noise are calibrated to a sum of clipped tables, so they cover a method only if each worker
uploads its table and keeps nothing of it. Worker noise covers every method: all that a worker computes or remembers
is then a function of its noisy tables, and the plan charges for each of those.
"""

from dataclasses import dataclass
from typing import Literal

from fedsketch.errors import FedsketchError

Noise = Literal["server", "worker", "shared"]
Unit = Literal["example", "client"]


@dataclass(frozen=True)
class Traits:
    remembers: bool  # a worker carries momentum or error from one round to the next
    nonlinear: bool  # it selects or signs values
    answers: bool  # it releases more in a second exchange
    steps_locally: bool  # it moves its weights by its own tables within a round

    def obstacles(self, unit: Unit) -> list[str]:
        """What workers do that noise on the sum would come too late for. A client's clip follows its local steps."""
        deeds = {
            "carry examples across rounds": self.remembers,
            "compress nonlinearly": self.nonlinear,
            "answer a second request": self.answers,
            "take local steps": self.steps_locally and unit == "example",
        }
        return [deed for deed, done in deeds.items() if done]

    def least_noise(self, unit: Unit) -> Noise:
        return "worker" if self.obstacles(unit) else "server"

    def require_accounted(self, method: str, unit: Unit, noise: Noise | None) -> None:
        if noise not in (None, "worker") and self.obstacles(unit):
            raise FedsketchError(
                f"{noise} noise cannot be accounted for method {method}, whose workers would "
                f"{' and '.join(self.obstacles(unit))} before the whole noise: use --noise worker"
            )


SENDS_ITS_TABLE = Traits(remembers=False, nonlinear=False, answers=False, steps_locally=False)
