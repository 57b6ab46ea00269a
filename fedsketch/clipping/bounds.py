"""Which parameters share a bound: all of them in flat clipping, or those of a layer."""

from collections.abc import Mapping, Sequence

from fedsketch.errors import FedsketchError

MaxNorm = float | Sequence[float] | Mapping[str, float]


class Bounds:
    """`limits[layer_of[name]]` bounds the joint norm of all the parameters that have that index."""

    def __init__(self, max_norm: MaxNorm, names: Sequence[str]) -> None:
        if isinstance(max_norm, Sequence):
            if len(max_norm) != len(names):
                raise FedsketchError(f"max_norm lists {len(max_norm)} bounds for {len(names)} trainable parameters")
            max_norm = dict(zip(names, max_norm, strict=True))
        elif not isinstance(max_norm, Mapping):
            max_norm = {"": max_norm}
        keys, self.limits = list(max_norm), [float(limit) for limit in max_norm.values()]
        if not all(limit > 0 for limit in self.limits):
            raise FedsketchError(f"max_norm must be positive, not {next(x for x in self.limits if not x > 0)}")
        index = {key: i for i, key in enumerate(keys)}
        self.layer_of = {}
        for name in names:
            key = name
            while key and key not in index:
                key = key.rpartition(".")[0]
            if key not in index:
                raise FedsketchError(f"max_norm gives no bound for parameter {name!r}")
            self.layer_of[name] = index[key]
        if idle := sorted(set(range(len(keys))) - set(self.layer_of.values())):
            raise FedsketchError(f"max_norm names {keys[idle[0]]!r}, which covers no trainable parameter")
