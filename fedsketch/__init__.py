"""Differentially private federated training that sends very few bytes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedsketch.errors import FedsketchError

if TYPE_CHECKING:
    from fedsketch.clipping import Clipper, register_rule, replace_batch_norm
    from fedsketch.prediction import load
    from fedsketch.problem.task import Task
    from fedsketch.tasks import named_task as load_task
    from fedsketch.training import train

__all__ = ["Clipper", "FedsketchError", "Task", "load", "load_task", "register_rule", "replace_batch_norm", "train"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # Torch loads on first use, so that the command can reject a bad setting at once.
    if name == "sketch":
        return import_module("fedsketch.sketch")
    if name == "Task":
        return import_module("fedsketch.problem.task").Task
    if name == "load":
        return import_module("fedsketch.prediction").load
    if name == "load_task":
        return import_module("fedsketch.tasks").named_task
    if name == "train":
        return import_module("fedsketch.training").train
    if name in __all__:
        return getattr(import_module("fedsketch.clipping"), name)
    raise AttributeError(f"module 'fedsketch' has no attribute {name!r}")
