"""The slow truth: ordinary autograd in float64, one example at a time."""

import copy
import math
import warnings

import torch

from fedsketch import Clipper
from fedsketch.clipping.batches import mapped, size_of, take
from fedsketch.clipping.model import layout_of
from fedsketch.sketch.factored import FactoredSketch

MODES = ["auto", "fused", "reweight", "naive"]


def gradients(model, loss_fn, batch):
    """For each example, each trainable parameter's gradient."""
    model = copy.deepcopy(model).double().cpu()
    # Contiguous, because torch's own GroupNorm crashes on a channels-last input that needs no gradient.
    batch = mapped(batch, lambda x: x.double().cpu().contiguous() if x.is_floating_point() else x.cpu())
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for i in range(size_of(batch)):
        loss = loss_fn(model, take(batch, [i])).sum()
        found = torch.autograd.grad(loss, list(named.values()), allow_unused=True, materialize_grads=True)
        yield {name: gradient.to_dense() for name, gradient in zip(named, found, strict=True)}


def explicit_sketch(sketch, tensors):
    """The factored sketch from its definition, with none of the kernels."""
    table = torch.zeros(sketch.layout.cells, dtype=torch.float64)
    for name, parts in sketch.parts.items():
        for part in parts:
            x = tensors[name]
            for axis, hash in enumerate(part.hashes):
                if hash is not None:
                    bucket, sign = hash.locate_all(0, "cpu")
                    matrix = torch.nn.functional.one_hot(bucket, hash.columns).double() * sign[:, None]
                    matrix = torch.block_diag(*[matrix] * (x.shape[axis] // hash.size))
                    x = (x.movedim(axis, -1) @ matrix).movedim(-1, axis)
            table[part.cells] = x.flatten() / sketch.layout.rows**0.5
    return table


def tables(model, loss_fn, batch, compression=1, rows=1, seed=0):
    """(examples, cells)"""
    sketch = FactoredSketch(layout_of(model, compression, rows), seed)
    return torch.stack([explicit_sketch(sketch, each) for each in gradients(model, loss_fn, batch)])


def assert_matches(model, loss_fn, batch, mode="auto", compression=1, rows=1, slow=False, tolerance=1e-4, **options):
    """Clips about half of the examples. Unless `slow`, taking the general path is a failure."""
    expected = tables(model, loss_fn, batch, compression, rows, seed=11)
    norms = expected.norm(dim=1)
    bound = float(norms.median()) or 1.0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = Clipper(model, loss_fn, bound, mode, compression, rows=rows, **options)(batch, seed=11)
    gave_up = [str(warning.message) for warning in caught if "pass of its own" in str(warning.message)]
    assert bool(gave_up) == slow, gave_up
    torch.testing.assert_close(result.norms.cpu().double(), norms, rtol=tolerance, atol=tolerance * bound)
    table = (bound / norms).clamp(max=1) @ expected
    assert (result.table.cpu() - table).norm() <= tolerance * bound * len(norms)
    return result


def matrix_of(sketch, shapes):
    """(parameters, cells): what a function that sketches tensors of these shapes makes of each unit vector."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    units = [dict(zip(shapes, unit.split(sizes), strict=True)) for unit in torch.eye(sum(sizes))]
    return torch.stack([sketch({name: x.view(shapes[name]) for name, x in unit.items()}) for unit in units])


def squared_output(model, batch):
    """A loss whose gradient differs at every output."""
    out = model(*batch)
    out = (out[0] if isinstance(out, tuple) else out).reshape(len(batch[0]), -1)
    return (out - torch.arange(out.shape[1], device=out.device).sin()).square().sum(1)


class Wired(torch.nn.Module):
    """A model made of `parts` and a function of itself."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)
