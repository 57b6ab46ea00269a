"""Describes a model with a schema. A linear one has an effect for each column: its coefficients."""

import numpy as np
from torch import nn

from fedsketch.problem.description import Column, Description, Effect
from fedsketch.tasks.tables.schema import Schema

_ENDS = -2, 2  # of a number's line, in scaled units: its range, or two deviations from its mean


def _weights(schema: Schema, model: nn.Linear) -> tuple[np.ndarray, list[str]]:
    """By output and input, in log odds or in the label's units; and the outputs' names."""
    weights, classes = model.weight.detach().cpu().double().numpy(), schema.target.categories
    if not classes:
        return weights * schema.target.scale[1], [""]
    return (weights[1:] - weights[:1], [""]) if len(classes) == 2 else (weights - weights.mean(0), classes)


def _columns(schema: Schema, model: nn.Linear) -> list[Column]:
    weights, outputs = _weights(schema, model)
    starts, columns = np.cumsum([column.width for column in schema.features.values()]), []
    for (name, column), own in zip(schema.features.items(), np.split(weights, starts[:-1], 1), strict=True):
        if column.categories:
            own = own - own.mean(1, keepdims=True) * (column.width > 1)
            levels = [list(zip(column.categories, row, strict=True)) for row in own.tolist()]
            effects = [Effect(levels=each, output=x) for each, x in zip(levels, outputs, strict=True)]
        else:
            centre, unit = column.scale
            lines = [[(centre + end * unit, end * slope) for end in _ENDS] for slope in own[:, 0].tolist()]
            effects = [Effect(curve=line, output=x) for line, x in zip(lines, outputs, strict=True)]
        kind = "category" if column.categories else "number"
        columns.append(Column(name=name, kind=kind, effects=effects, importance=float((own**2).mean()) ** 0.5))
    return columns


def describe(schema: Schema, model: nn.Module) -> Description:
    return Description(
        label=schema.label,
        classes=schema.target.categories or (),
        columns=_columns(schema, model) if isinstance(model, nn.Linear) else (),
        notes=["A line spans its column's range, or two deviations around the mean, even where no such value occurs."],
        public=[f"The schema: the name, and the scale or the categories, of each of {', '.join(schema.columns)}"],
    )
