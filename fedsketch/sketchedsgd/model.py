"""Marks which of a model's parameters are compressed."""

from typing import Any

from torch import nn


class SketchedModel:
    """Sets `do_sketching` on each parameter, and otherwise stands for `model`, with the same `state_dict`.

    Biases are sketched if `sketchBiases`, and other parameters if they have at least `sketchParamsLargerThan` values.
    """

    model: nn.Module

    def __init__(self, model: nn.Module, sketchBiases: bool = False, sketchParamsLargerThan: int = 0) -> None:
        vars(self)["model"] = model
        biases = {id(getattr(module, "bias", None)) for module in model.modules()}
        for p in model.parameters():
            vars(p)["do_sketching"] = sketchBiases if id(p) in biases else p.numel() >= sketchParamsLargerThan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):  # copying and pickling must see the wrapper, not the model
            raise AttributeError(name)
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model":
            vars(self)[name] = value
        else:
            setattr(self.model, name, value)
