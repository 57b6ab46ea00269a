"""Results as JSON, and their comparison: the structure exactly, and real numbers to a tolerance."""

import json
import lzma

import numpy as np
import torch

TOLERANCE = 2e-4  # as a share of the largest value in a tensor: far above float32's rounding


def plain(value):
    """What JSON can hold. A tensor becomes its dtype, shape and values."""
    if isinstance(value, torch.Tensor):
        values = value.detach().flatten().tolist()
        values = [float(f"{x:.7g}") for x in values] if value.is_floating_point() else values
        return {"dtype": str(value.dtype), "shape": list(value.shape), "values": values}
    if isinstance(value, dict):
        return {str(key): plain(x) for key, x in value.items()}
    return [plain(x) for x in value] if isinstance(value, list | tuple) else value


def save(path, value):
    text = json.dumps(plain(value), indent=None if path.suffix == ".xz" else 1).encode() + b"\n"
    path.write_bytes(lzma.compress(text) if path.suffix == ".xz" else text)


def load(path):
    return json.loads(lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes())


def differences(today, released, tolerance=TOLERANCE, *, may_grow=False, where=""):
    """A line for each place in which `today` differs. With `may_grow`, its dicts may have further keys."""
    return list(_differences(plain(today), released, tolerance, may_grow, where))


def _differences(today, released, tolerance, may_grow, where):
    if isinstance(today, dict) and isinstance(released, dict):
        if odd := released.keys() - today.keys() if may_grow else released.keys() ^ today.keys():
            yield f"{where}: only one side has {sorted(odd)}"
        for key in (key for key in released if key in today):
            if key in ("values", "levels") and "dtype" in released:
                yield from _of_numbers(today[key], released[key], tolerance, key == "levels", where)
            else:
                yield from _differences(today[key], released[key], tolerance, may_grow, f"{where}/{key}")
    elif isinstance(today, list) and isinstance(released, list):
        if len(today) != len(released):
            yield f"{where}: {len(today)} items, and the release had {len(released)}"
        for index, pair in enumerate(zip(today, released, strict=False)):
            yield from _differences(*pair, tolerance, may_grow, f"{where}/{index}")
    elif isinstance(released, float) and type(today) in (int, float):
        yield from _of_numbers([today], [released], tolerance, False, where)
    elif today != released:
        yield f"{where}: {today!r}, and the release had {released!r}"


def _of_numbers(today, released, tolerance, are_levels, where):
    """Integers are exact, but for the levels of rounded values: a few of those may fall on the other side of a tie."""
    if len(today) != len(released):
        yield f"{where}: {len(today)} values, and the release had {len(released)}"
    elif today != released:
        gaps = np.abs(np.subtract(today, released))
        if are_levels:
            close = gaps.max() <= 1 and gaps.sum() <= max(2, len(gaps) / 20)
        else:
            close = isinstance(released[0], float) and gaps.max() <= tolerance * np.abs(released).max()
        if not close:
            worst = gaps.argmax()
            yield f"{where}[{worst}]: {today[worst]}, and the release had {released[worst]}"
