"""`fedavg` (McMahan et al. 2017): each worker takes local steps, and uploads the sum of their tables.

The steps of a round share its hash, so that sum is the sketch of the worker's whole move. Momentum is applied to
the mean move (Hsu et al. 2019). The steps themselves are in `federation/tables.py`, as each needs its own noise.
"""

from fedsketch.methods.base import reads
from fedsketch.methods.fresh import Fresh
from fedsketch.privacy.traits import Traits


class FedAvg(Fresh):
    traits = Traits(remembers=False, nonlinear=False, answers=False, steps_locally=True)
    takes = reads(compression=1.0, rows=1, local_steps=4)
