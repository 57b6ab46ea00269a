"""The nodes that a worker process has served lately, each with its data and its model."""

import gc
from collections.abc import Callable, Hashable

import torch

from fedsketch.clipping.memory import share_of
from fedsketch.engines.node import Node

_MOST_NODES = 16
_SHARE_FOR_IDLE = 0.25  # of the worker's part of a GPU. The rest is for the node that is training


class NodeCache:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}  # the least lately used first

    def get(self, key: Hashable, make: Callable[[], Node]) -> Node:
        """The others are dropped, oldest first, while they are too many or fill a GPU. They can be built again."""
        node = self._nodes.pop(key, None) or make()
        while len(self._nodes) >= _MOST_NODES:
            del self._nodes[next(iter(self._nodes))]
        while self._fill_a_gpu():
            del self._nodes[next(iter(self._nodes))]
            gc.collect()  # a node's parts refer to each other
        self._nodes[key] = node
        return node

    def _fill_a_gpu(self) -> bool:
        devices = {node.clients.replica.device for node in self._nodes.values() if node.clients}
        return any(x.type == "cuda" and torch.cuda.memory_allocated(x) > _SHARE_FOR_IDLE * share_of(x) for x in devices)
