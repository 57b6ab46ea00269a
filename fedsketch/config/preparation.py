"""From settings to a server that is ready to start. All that can be refused is, before anything is written or sent."""

from dataclasses import dataclass, replace
from pathlib import Path

from fedsketch import startup
from fedsketch.config import planning
from fedsketch.config.aiming import with_aiming
from fedsketch.config.builder import build
from fedsketch.config.defaults import resolve, with_learning_rate
from fedsketch.config.devices import pick_device
from fedsketch.config.plugin_checks import check_plugins
from fedsketch.config.plugins import NO_OBJECTS, Objects, choose
from fedsketch.config.trial import try_out
from fedsketch.errors import FedsketchError
from fedsketch.federation import checkpoints, roster
from fedsketch.federation.server import Server
from fedsketch.privacy.plan import Plan
from fedsketch.problem.task import Task
from fedsketch.reports import folder
from fedsketch.reports.outline import Outline
from fedsketch.settings import OF_ONE_COMMAND, PATHS, Settings, flag_name, parse, read_file
from fedsketch.tasks import load_task, schemas

# None of these enters the privacy plan.
MAY_CHANGE = {
    *OF_ONE_COMMAND, "device", "microbatch", "timeout", "checkpoint_every", "eval_every", "data_dir", "test_data",
    "schema_file", "lr",
}  # fmt: skip


@dataclass(frozen=True)
class Job:
    """A run that is ready for an engine."""

    settings: Settings  # with all their defaults, for the code that builds an engine's nodes
    task: Task
    server: Server
    outline: Outline
    out: Path
    resumes: bool
    timeout: float  # seconds to wait in an exchange
    last_round: int  # at which this command stops
    checkpoint_every: int | None
    has_ledger: bool
    sole_ledger: Path | None  # one that is known to pay for every client


def _stored(asked: Settings) -> tuple[Settings, Plan] | None:
    """Those of the run to resume. A command that names its settings starts the run if it never began."""
    if not asked.resume:
        folder.require_free(asked.out)
        return None
    if asked.out is None:
        raise FedsketchError("--resume needs --out, the folder of the run")
    if not (asked.out / checkpoints.JOURNAL).exists():
        if asked.model_fields_set <= MAY_CHANGE:
            raise FedsketchError(f"{asked.out} holds no run to resume")
        folder.require_free(asked.out)
        return None
    try:
        settings, plan = planning.from_json(checkpoints.read_journal(asked.out)[0])
    except (KeyError, TypeError) as error:
        raise checkpoints.unreadable_journal(asked.out, error) from None
    if checkpoints.began_with_a_ledger(asked.out) and asked.ledger is None:
        raise FedsketchError(f"the run in {asked.out} is charged to a ledger: give --ledger again")
    given = {name: getattr(asked, name) for name in sorted(asked.model_fields_set)}
    if plan.unit == "client":  # such a run does not store it
        given.pop("examples", None)
    if "lr" not in given and (asked.out / folder.SETTINGS).exists():  # an earlier resume may have lowered it
        given["lr"] = parse(read_file(asked.out / folder.SETTINGS)).lr or settings.lr
    for name, value in given.items():
        if name not in MAY_CHANGE and value != (was := getattr(settings, name)):
            raise FedsketchError(f"the run in {asked.out} has {flag_name(name)} {was}, and cannot go on with {value}")
    return settings.model_copy(update=given), plan


def outline_of(settings: Settings, engine: str) -> Outline:
    """A summary is made to be passed on alone, so its settings have no paths."""
    paths = set(map(flag_name, PATHS))
    values = {key.replace("-", "_"): value for key, value in settings.as_stored().items() if key not in paths}
    if settings.model and "/" in settings.model and Path(settings.model).expanduser().is_dir():
        values["model"] = Path(settings.model).name
    return Outline(values, settings.as_toml(), engine, settings.eval_every or 1, settings.compressibility)


def prepare(settings: Settings, engine: str, task: Task | None = None, objects: Objects = NO_OBJECTS) -> Job:
    settings = settings.model_copy(update={"engine": engine})
    stored = _stored(settings)
    settings = stored[0] if stored else settings
    chosen = choose(settings, objects)
    if settings.compressibility and engine != "local":
        raise FedsketchError("compressibility reads every client's examples, so it needs the local engine")
    device = pick_device(settings.device)
    paths = {name: getattr(settings, name) for name in ("data_dir", "test_data", "schema_file")}
    absolute = {name: path.absolute() for name, path in paths.items() if path}  # so that a run resumes from anywhere
    if settings.out and settings.data_dir and settings.out.resolve() == settings.data_dir.resolve():
        raise FedsketchError(f"results are public, so --out must lie apart from the data in {settings.data_dir}")
    # A resumed model must go on reading its inputs as it has learned to.
    files = schemas.stored_in(settings.out) if stored and settings.out else {}
    task = task or load_task(settings, files, device=lambda: device)
    if settings.clients not in (None, task.clients):
        raise FedsketchError(f"the task has {task.clients} clients, not {settings.clients}")
    if stored:
        plan = stored[1]
    else:
        named = settings.model_copy(update={"clients": task.clients, "model": task.model or None, **absolute})
        named = with_aiming(named, task)
        chosen = choose(named, objects)
        settings = resolve(named, chosen, task)
        with startup.waiting():  # for the accountant
            plan = planning.make_plan(settings, task)
        settings = with_learning_rate(settings, chosen, task, plan)
    server = Server(build(settings, plan, chosen), task, device)
    outline = outline_of(settings, engine)
    if settings.roster:
        members = roster.read(roster.Roster, settings.roster)
        server.keyring, outline = members.keyring(), replace(outline, sites=tuple(members.names))
    check_plugins(server.replica)
    try_out(settings, server.replica, task)
    return Job(
        settings=settings,
        task=task,
        server=server,
        outline=outline,
        out=settings.out or folder.fresh_folder(),
        resumes=stored is not None,
        timeout=settings.timeout,
        last_round=min(settings.stop_after or plan.rounds, plan.rounds),
        checkpoint_every=settings.checkpoint_every,
        has_ledger=settings.ledger is not None,
        sole_ledger=None if engine == "mpi" else settings.ledger,  # each rank may have its own
    )
