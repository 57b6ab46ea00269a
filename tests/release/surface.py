"""The public signatures, flags and run-config keys, read from whichever fedsketch is imported."""

import importlib
import inspect
import re
import tomllib
from pathlib import Path

import fedsketch
from tests.release.commands import output_of

MODULES = (
    "fedsketch",
    "fedsketch.sketch",
    "fedsketch.sketchedsgd",
    "fedsketch.distributed",
    "fedsketch.engines.flower",
)
COMMANDS = ("run", "plan", "audit", "ledger", "evaluate")
# The methods that the manual describes. Operators and attributes are in programs.py.
_METHODS = {
    "Clipper": "__call__ per_example_grads",
    "Task": "from_datasets",
    "CSVec": "accumulateVec accumulateTable zero unSketch l2estimate median half_ float_ cpu_ cuda_",
    "TopHCS": "accumulateVec store accumulateTable zero topKSum",
    "SketchedSGD": "step",
    "SketchedSum": "__call__ item backward",
    "SketchedDPOptimizer": "step",
    "SketchStrategy": "start",
}


def parameters_of(function):
    """Each as its name, kind and default."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, _default_of(p)] for p in parameters]


def _default_of(parameter):
    if parameter.default is parameter.empty:
        return "required"
    return "a function" if inspect.isfunction(parameter.default) else repr(parameter.default)


def signatures():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted(set(module.__all__) - {"FedsketchError"}):
            owner = getattr(module, name)
            found[f"{module.__name__}:{name}"] = parameters_of(owner)
            for method in _METHODS.get(name, "").split():
                found[f"{module.__name__}:{name}.{method}"] = parameters_of(getattr(owner, method))
    return found


def breaks(today, released):
    """The parameters for which a call that the release took would now fail, or mean something else."""

    def kept(place, name, kind, default):
        candidates = today[place : place + 1] if kind.startswith("POSITIONAL") else today
        return any(new[:2] == [name, kind] and default in (new[2], "required") for new in candidates)

    moved = [old for place, old in enumerate(released) if not kept(place, *old)]
    demanded = [new for new in today if new not in released and new[2] == "required" and "VAR_" not in new[1]]
    return moved + demanded


def flags_in(help):
    """Each flag, with its choices if it lists any."""
    listed = "\n".join(re.findall(r"^  (--\S+(?: \S+)*)", help, re.MULTILINE))
    choices = dict(re.findall(r"(--[\w-]+) \{?([\w-]+(?:[|,][\w-]+)+)", listed))
    return {flag: re.findall(r"[\w-]+", choices.get(flag, "")) for flag in re.findall(r"--[\w-]+", listed)}


def flags():
    return {command: flags_in(output_of(command, "--help")) for command in COMMANDS}


def run_config():
    """What the checkout's Flower app declares. `flwr run -c` takes no other key."""
    project = tomllib.loads((Path(fedsketch.__file__).parents[1] / "pyproject.toml").read_text())
    return project["tool"]["flwr"]["app"]["config"]
