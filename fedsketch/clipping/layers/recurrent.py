"""RNN, GRU and LSTM, as layers and as cells.

torch's fused layers do not show their gates' gradients, so the steps are run here. Each weight is
still tapped only once, for all steps together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fedsketch.clipping.layers.linear import linear_terms
from fedsketch.clipping.parts import Terms
from fedsketch.clipping.recorder import Recorder, rule

State = tuple[Tensor, ...]


def _lstm(gates: Tensor, state: State) -> State:
    input, forget, _, output = gates.sigmoid().chunk(4, 1)
    width = input.shape[1]
    cell = torch.addcmul(forget * state[1], input, gates[:, 2 * width : 3 * width].tanh())
    return output * cell.tanh(), cell


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[1], state[0].shape[1]]
    (gates, news), (state_gates, state_news) = from_input.split(sizes, 1), from_state.split(sizes, 1)
    reset, keep = (gates + state_gates).sigmoid().chunk(2, 1)
    new = torch.addcmul(news, reset, state_news).tanh()
    return (torch.addcmul(new, keep, state[0] - new),)


# The layers whose gates are one sum of the two products. A GRU needs them apart.
_SUMMED: dict[str, Callable[[Tensor, State], State]] = {
    "lstm": _lstm,
    "rnn_tanh": lambda gates, _: (gates.tanh(),),
    "rnn_relu": lambda gates, _: (gates.relu(),),
}


@rule(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)
def cell(recorder: Recorder, func: Callable, input: Tensor, hx: Any, *weights: Any) -> Any:
    if not any(map(recorder.parts, weights)):
        return NotImplemented
    kind, biases = func.__name__.removesuffix("_cell"), (*weights[2:], None, None)
    state = tuple(hx) if kind == "lstm" else (hx,)
    with recorder:
        from_input, from_state = F.linear(input, weights[0], biases[0]), F.linear(state[0], weights[1], biases[1])
    state = _gru(from_input, from_state, state) if kind == "gru" else _SUMMED[kind](from_input + from_state, state)
    return state if kind == "lstm" else state[0]


class _Stepped:
    """A linear layer that is applied step by step: step t gives base[:, t] + bias + input weight^T."""

    def __init__(self, recorder: Recorder, base: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        weights, biases, size = recorder.parts(weight), recorder.parts(bias), recorder.size
        inputs: dict[int, Tensor] = {}

        def terms(gradient: Tensor) -> Terms:
            a = torch.stack([inputs[t] for t in range(len(inputs))], 1)
            g = gradient.reshape(size, -1, gradient.shape[-1])
            return linear_terms(weights, biases, g, [part.fold(a, 1, -1) for part in weights])

        base = base if bias is None else base + recorder.constant(bias)
        base = recorder.tap(base, None, weights + biases, terms) if weights or biases else base
        self._inputs, self._bases, self._matrix = inputs, base.unbind(1), recorder.constant(weight).T

    def __call__(self, t: int, x: Tensor) -> Tensor:
        self._inputs[t] = x.detach()
        return torch.addmm(self._bases[t], x, self._matrix)


def _direction(
    recorder: Recorder, kind: str, x: Tensor, state: State, weights: Sequence[Any], live: Tensor | None, reverse: bool
) -> tuple[Tensor, State]:
    """One direction of one layer, on (examples, steps, width). `live` marks the steps that each example has."""
    w_ih, w_hh, b_ih, b_hh, w_hr = weights
    with recorder:
        from_input = F.linear(x, w_ih, b_ih)
    zeros = from_input.new_zeros(*x.shape[:2], 1)
    recur = _Stepped(recorder, zeros.expand_as(from_input) if kind == "gru" else from_input, w_hh, b_hh)
    shrink = None if w_hr is None else _Stepped(recorder, zeros.expand(-1, -1, len(w_hr)), w_hr, None)
    inputs, outputs = from_input.unbind(1) if kind == "gru" else (), []
    for t in reversed(range(x.shape[1])) if reverse else range(x.shape[1]):
        gates = recur(t, state[0])
        new = _gru(inputs[t], gates, state) if kind == "gru" else _SUMMED[kind](gates, state)
        new = new if shrink is None else (shrink(t, new[0]), new[1])
        state = (
            new
            if live is None
            else tuple(torch.where(live[:, t, None], *pair) for pair in zip(new, state, strict=True))
        )
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if reverse else outputs, 1), state


def _layers(
    recorder: Recorder, kind: str, x: Tensor, start: Sequence[Tensor], live: Tensor | None, weights: Sequence[Tensor],
    biased: bool, layers: int, dropout: float, training: bool, bidirectional: bool,
) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
    directions, finals = 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, training) if layer else x, []
        for n in range(layer * directions, (layer + 1) * directions):
            own: Sequence[Any] = weights[n * each : (n + 1) * each]
            own = [*own[:2], *(() if biased else (None, None)), *own[2:], None][:5]
            out, final = _direction(
                recorder, kind, x, tuple(s[n] for s in start), own, live, reverse=n % directions == 1
            )
            outputs.append(out)
            finals.append(final)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x, [torch.stack(states) for states in zip(*finals, strict=True)]


@rule(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def recurrent(recorder: Recorder, func: Callable, input: Tensor, *args: Any) -> Any:
    packed = isinstance(args[2], list | tuple)
    hx, weights, *options = args[1:] if packed else args[:-1]
    kind, start = func.__name__, list(hx) if func is torch.lstm else [hx]
    if not any(map(recorder.parts, weights)) or start[0].shape[1] % recorder.size:
        return NotImplemented
    if not packed:
        out, finals = _layers(
            recorder, kind, input if args[-1] else input.transpose(0, 1), start, None, weights, *options
        )
        return out if args[-1] else out.transpose(0, 1).contiguous(), *finals
    # Packing sorts the examples by length. They go back to the batch's order for the steps.
    lengths, same = args[0], torch.arange(start[0].shape[1], device=input.device)
    order, inverse = recorder.packings[-1] if recorder.packings else (same, same)
    recorder.trace.append(("packed", bool((order != same).any())))
    live = (same < lengths.to(input.device)[:, None])[..., None]
    x = input.new_zeros(*live.shape[:2], input.shape[1]).masked_scatter(live, input).transpose(0, 1)[inverse]
    out, finals = _layers(recorder, kind, x, [s[:, inverse] for s in start], live[..., 0].T[inverse], weights, *options)
    return out[order].transpose(0, 1)[live[..., 0]], *(final[:, order] for final in finals)


def note_packing(recorder: Recorder, args: tuple, kwargs: dict[str, Any]) -> None:
    """Before a recurrent module runs: how its input was sorted, which the function inside is not told."""
    sequence = args[0] if args else kwargs.get("input")
    if isinstance(sequence, PackedSequence):
        same = torch.arange(int(sequence.batch_sizes[0]), device=sequence.data.device)
        order, inverse = sequence.sorted_indices, sequence.unsorted_indices
        recorder.packings.append((same, same) if order is None or inverse is None else (order, inverse))
