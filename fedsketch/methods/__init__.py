"""Compression methods, a file each. Private."""

from fedsketch.methods.base import Method, Options
from fedsketch.methods.fedavg import FedAvg
from fedsketch.methods.fetchsgd import FetchSGD
from fedsketch.methods.fresh import Fresh
from fedsketch.methods.local_top_k import LocalTopK
from fedsketch.methods.pkk import Pkk
from fedsketch.methods.random_k import RandomK
from fedsketch.methods.signum import Signum
from fedsketch.methods.sketched_sgd import SketchedSGD
from fedsketch.methods.tophcs import TopHCS
from fedsketch.methods.true_top_k import TrueTopK
from fedsketch.methods.uncompressed import Uncompressed

METHODS: dict[str, type[Method]] = {
    "fresh": Fresh,
    "fetchsgd": FetchSGD,
    "none": Uncompressed,
    "true-topk": TrueTopK,
    "sketched-sgd": SketchedSGD,
    "tophcs": TopHCS,
    "local-topk": LocalTopK,
    "pkk": Pkk,
    "random-k": RandomK,
    "signum": Signum,
    "fedavg": FedAvg,
}

__all__ = ["METHODS", "Method", "Options"]
