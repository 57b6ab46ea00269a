"""Rules that users register for their own modules, and the temporary hooks that apply them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch.clipping.layers.recurrent import note_packing
from fedsketch.clipping.parts import Terms, Unbatchable, formed_terms
from fedsketch.clipping.recorder import Recorder
from fedsketch.errors import FedsketchError

ModuleRule = Callable[[Any, tuple, Tensor], Mapping[str, Tensor]]
_RULES: dict[type[nn.Module], ModuleRule] = {}


def register_rule(module_type: type[nn.Module]) -> Callable[[ModuleRule], ModuleRule]:
    """A decorator for `rule(module, inputs, output_gradient)`, for modules of exactly this type.

    `inputs` holds the positional arguments of the module's `forward`, which must return one tensor with
    the batch first. The rule returns the gradient of each of the module's own parameters, by name, with a
    first axis for the examples. It applies to clippers that are made afterwards.
    """

    def register(module_rule: ModuleRule) -> ModuleRule:
        _RULES[module_type] = module_rule
        return module_rule

    return register


def watched_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module) in _RULES or isinstance(module, nn.RNNBase)]


def _apply_rule(recorder: Recorder, module: nn.Module, stack: contextlib.ExitStack) -> None:
    own = {name: p for name, p in module._parameters.items() if p is not None and recorder.parts(p)}
    parts, size, kind = {name: recorder.parts(p) for name, p in own.items()}, recorder.size, type(module)

    def before(module: nn.Module, inputs: tuple) -> None:
        module._parameters.update({name: p.detach() for name, p in own.items()})  # type: ignore[misc]

    def after(module: nn.Module, inputs: tuple, out: Any) -> Tensor:
        module._parameters.update(own)
        if not isinstance(out, Tensor) or out.shape[:1] != (size,):
            raise Unbatchable(f"{kind.__name__} has a rule, but does not return one tensor with the batch first")
        if recorder.owners:
            for x in (out, *inputs):
                recorder.owners.expect_in_order(x, f"the rule for {kind.__name__}")
        plain = {i: x for i, x in enumerate(inputs) if not isinstance(x, Tensor)}
        tensors, count = [x for x in inputs if isinstance(x, Tensor)], len(inputs)

        def terms(gradient: Tensor, *saved: Tensor) -> Terms:
            rest = iter(saved)
            found = _RULES[kind](module, tuple(plain[i] if i in plain else next(rest) for i in range(count)), gradient)
            for name, parameter in own.items():
                if name not in found or found[name].shape != (size, *parameter.shape):
                    raise FedsketchError(
                        f"the rule for {kind.__name__} must give {name!r} in the shape {(size, *parameter.shape)}"
                    )
                yield from formed_terms(parts[name], found[name])

        first = next((x for x in tensors if x.shape[:1] == (size,)), None)
        every = [part for each in parts.values() for part in each]
        return recorder.tap(out, first, every, terms, *tensors) if torch.is_grad_enabled() else out

    if own:
        stack.callback(module._parameters.update, own)
        stack.enter_context(module.register_forward_pre_hook(before))
        stack.enter_context(module.register_forward_hook(after, prepend=True))


@contextlib.contextmanager
def hooks(recorder: Recorder, modules: Sequence[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            if type(module) in _RULES:
                _apply_rule(recorder, module, stack)
            else:
                stack.enter_context(
                    module.register_forward_pre_hook(
                        lambda _, args, kwargs: note_packing(recorder, args, kwargs), with_kwargs=True
                    )
                )
        yield
