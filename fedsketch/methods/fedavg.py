"""`fedavg` (McMahan et al. 2017): each worker takes local steps, and uploads the sum of their sketches.

The steps of a round share its hash, so that sum is the sketch of the worker's whole move. Momentum is applied to
the mean move (Hsu et al. 2019). The steps themselves are in `federation/worker.py`, as each needs its own noise.
"""

from fedsketch.methods.base import Method, reads


class FedAvg(Method):
    takes = reads(compression=1.0, rows=1, local_steps=4)
    lr_factors = (2.0, 1.0)

    @classmethod
    def is_linear_in_tables(cls, top_k: int | None) -> bool:
        return True
