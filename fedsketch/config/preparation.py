"""From settings to a server that is ready to start. All that can be refused is, before anything is written or sent."""

from dataclasses import dataclass
from pathlib import Path

from fedsketch.clipping.batches import mapped, take
from fedsketch.config.defaults import resolve, with_learning_rate
from fedsketch.errors import FedsketchError
from fedsketch.federation import checkpoints
from fedsketch.federation.replica import pick_device
from fedsketch.federation.runs import RunServer
from fedsketch.federation.setup import Setup, make_plan
from fedsketch.federation.tables import Tables
from fedsketch.problem.task import Task
from fedsketch.reports import folder
from fedsketch.settings import OF_ONE_COMMAND, Settings, flag_name, parse, read_file
from fedsketch.tasks import load_task, schemas

# None of these enters the privacy plan.
_MAY_CHANGE = {
    *OF_ONE_COMMAND, "device", "microbatch", "timeout", "checkpoint_every", "eval_every", "data_dir", "test_data",
    "schema_file", "lr",
}  # fmt: skip


@dataclass(frozen=True)
class Job:
    task: Task
    server: RunServer
    out: Path
    resumes: bool


def _stored(asked: Settings) -> Setup | None:
    """The setup of the run to resume. A command that names its settings starts the run if it never began."""
    if not asked.resume:
        folder.require_free(asked.out)
        return None
    if asked.out is None:
        raise FedsketchError("--resume needs --out, the folder of the run")
    if not (asked.out / checkpoints.JOURNAL).exists():
        if asked.model_fields_set <= _MAY_CHANGE:
            raise FedsketchError(f"{asked.out} holds no run to resume")
        folder.require_free(asked.out)
        return None
    setup, _ = checkpoints.read_journal(asked.out)
    if checkpoints.began_with_a_ledger(asked.out) and asked.ledger is None:
        raise FedsketchError(f"the run in {asked.out} is charged to a ledger: give --ledger again")
    given = {name: getattr(asked, name) for name in sorted(asked.model_fields_set)}
    if setup.plan.unit == "client":  # such a run does not store it
        given.pop("examples", None)
    if "lr" not in given and (asked.out / folder.SETTINGS).exists():  # an earlier resume may have lowered it
        given["lr"] = parse(read_file(asked.out / folder.SETTINGS)).lr or setup.settings.lr
    for name, value in given.items():
        if name not in _MAY_CHANGE and value != (was := getattr(setup.settings, name)):
            raise FedsketchError(f"the run in {asked.out} has {flag_name(name)} {was}, and cannot go on with {value}")
    return Setup(setup.settings.model_copy(update=given), setup.plan)


def prepare(settings: Settings, engine: str, task: Task | None = None) -> Job:
    settings = settings.model_copy(update={"engine": engine})
    stored = _stored(settings)
    settings = stored.settings if stored else settings
    if settings.compressibility and engine != "local":
        raise FedsketchError("compressibility reads every client's examples, so it needs the local engine")
    device = pick_device(settings.device)
    paths = {name: getattr(settings, name) for name in ("data_dir", "test_data", "schema_file")}
    absolute = {name: path.absolute() for name, path in paths.items() if path}  # so that a run resumes from anywhere
    if settings.out and settings.data_dir and settings.out.resolve() == settings.data_dir.resolve():
        raise FedsketchError(f"results are public, so --out must lie apart from the data in {settings.data_dir}")
    # A resumed model must go on reading its inputs as it has learned to.
    task = task or load_task(settings, schemas.stored_in(settings.out) if stored and settings.out else {})
    if settings.clients not in (None, task.clients):
        raise FedsketchError(f"the task has {task.clients} clients, not {settings.clients}")
    if stored is None:
        named = settings.model_copy(update={"clients": task.clients, "model": task.model or None, **absolute})
        settings = resolve(named, task.train_size)
        plan = make_plan(settings, task.train_size)
    server = RunServer(stored or Setup(with_learning_rate(settings, plan), plan), task, device)
    if task.test_data is not None and settings.unit == "example":
        # A model that mixes examples is refused here, on public data, before any client runs it.
        Tables(server.replica, task, []).clipper(mapped(take(task.test_data, slice(4)), lambda x: x.to(device)))
    return Job(task, server, settings.out or folder.fresh_folder(), stored is not None)
