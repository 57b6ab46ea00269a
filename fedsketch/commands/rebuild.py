"""`fedsketch rebuild`: a run's model from its tables. They may come from anyone, so they choose no code and no file."""

from pathlib import Path
from typing import Any

import torch

from fedsketch.config import planning
from fedsketch.config.builder import build
from fedsketch.config.plugins import choose
from fedsketch.errors import FedsketchError
from fedsketch.federation.held import HeldReplica
from fedsketch.reports import folder, results, tables_file
from fedsketch.settings import BUILT_IN, OWN_FILES, PATHS, Settings, parse
from fedsketch.tasks.registry import load_task, without_clients


def _own_settings(stored: Settings, given: dict[str, Any]) -> Settings:
    """Without the stored paths and partition, which the model does not depend on."""
    if stored.task == "python" and "task" not in given:
        raise FedsketchError("the run was trained from Python: name its task with --task package.module:function")
    for name, is_outside in (("task", ":" in stored.task), ("model", "/" in (stored.model or ""))):
        if is_outside and name not in given:
            raise FedsketchError(
                f"the tables need {name} {getattr(stored, name)}: if you trust it, give it as --{name}"
            )
    if any(getattr(stored, name) not in names for name, names in BUILT_IN.items()) or not stored.table_bits:
        raise FedsketchError("the tables are not those of a built-in method")
    return parse(stored.model_copy(update=dict.fromkeys(PATHS) | {"partition": "iid"}).as_stored(), given)


def main(tables: Path, out: Path, **given: Any) -> None:
    tables, out = tables.expanduser(), out.expanduser()
    folder.require_free(out)
    shipped = tables_file.read(tables)
    try:
        stored, plan = planning.from_json(shipped.setup)
        fingerprint = shipped.replica["fingerprint"].view(4)
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise FedsketchError(f"{tables} is damaged: {error}") from None
    settings = _own_settings(stored, given)
    task = load_task(without_clients(settings) if settings.task in OWN_FILES else settings, shipped.files)
    replica = HeldReplica(build(settings, plan, choose(settings)), task, torch.device("cpu"))
    try:
        replica.restore(shipped.replica)
    except (ValueError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        raise FedsketchError(f"{tables} is damaged: {error}") from None
    if not replica.matches(fingerprint):
        raise FedsketchError(
            f"the tables in {tables} do not give the run's model: they are damaged, or the first weights that this "
            "task builds here are not those that the run began with"
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        folder.describe(out, settings.as_toml(), task.files)
        results.store_model(out, replica, task)
    except OSError as error:
        raise FedsketchError(f"cannot write to {out}: {error.strerror or error}") from None
    print(f"The model is in {(out / folder.MODEL).resolve()}")
