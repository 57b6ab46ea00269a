"""Runs a Flower simulation on a SuperLink of its own, on loopback, and leaves nothing running."""

import contextlib
import gc
import json
import math
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w
import torch

from fedsketch import __version__
from fedsketch.clipping.memory import SHARERS_VARIABLE
from fedsketch.config.preparation import prepare
from fedsketch.engines.flower import janitor
from fedsketch.engines.flower.client import LEDGER_VARIABLE, SIMULATION_VARIABLE
from fedsketch.engines.flower.server import STOP_VARIABLE
from fedsketch.errors import FedsketchError
from fedsketch.federation.checkpoints import JOURNAL
from fedsketch.federation.notes import state_folder
from fedsketch.reports.folder import SUMMARY
from fedsketch.settings import PATHS, Settings

# By default Flower and Ray report usage, look for updates, install packages and listen on every interface.
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_START_SECONDS = 120
_MOST_NODES, _WORKERS_PER_GPU = 16, 4


def _environment(home: Path) -> dict[str, str]:
    # Without this file in HOME, Ray asks cloud metadata addresses where it runs, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    # HOME moves, but packages and caches stay where they are.
    env.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    env.setdefault("CUPY_CACHE_DIR", str(Path.home() / ".cupy" / "kernel_cache"))
    env.setdefault("TRITON_CACHE_DIR", str(Path(env.get("TRITON_HOME", Path.home())) / ".triton" / "cache"))
    env.setdefault("XDG_STATE_HOME", str(state_folder().parent))
    env.setdefault("PYTHONUSERBASE", str(sysconfig.get_config_var("userbase")))
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", "")])
    private = {"HOME": str(home), "FLWR_HOME": str(home / ".flwr"), janitor.MARK: str(home)}
    private |= {SIMULATION_VARIABLE: "1", STOP_VARIABLE: str(home / "stop")}
    return env | QUIET | private | {"PYTHONUNBUFFERED": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def _start(command: list[str], **options: Any) -> subprocess.Popen:
    """A terminal sends Ctrl-C to every process, and Flower's would die in mid-round. They inherit its blocking."""
    if os.name != "posix":
        return subprocess.Popen(command, **options)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(command, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _temporary_home() -> Iterator[Path]:
    """The folder and the processes that are marked with it end with this block, or with this process."""
    home = tempfile.mkdtemp(prefix="fedsketch-")
    # In a session of its own, the janitor outlives a signal to the whole process group.
    command = [sys.executable, "-P", janitor.__file__, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            yield Path(home)
        finally:
            janitor.clean_up(home)
            process.kill()


@contextlib.contextmanager
def superlink() -> Iterator[dict[str, str]]:
    """Yields the environment in which `flwr` commands reach a new SuperLink."""
    with _temporary_home() as home:
        env, log = _environment(home), home / "superlink.log"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (home / ".flwr").mkdir()
        config = {"superlink": {"default": "own", "own": {"address": f"127.0.0.1:{port}", "insecure": True}}}
        (home / ".flwr" / "config.toml").write_text(tomli_w.dumps(config))
        command = [
            "flower-superlink",
            "--insecure",
            "--simulation",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        with log.open("w") as output:
            process = _start(command, cwd=home, env=env, stdout=output, stderr=output)
        deadline = time.monotonic() + _START_SECONDS
        while not _listens(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise FedsketchError(f"Flower's SuperLink did not start: {' '.join(log.read_text().split()[-60:])}")
            time.sleep(0.1)
        yield env


def _listens(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def _workers(nodes: int, gpus: int) -> int:
    """As many worker processes as there are cores or nodes, but few for a GPU: each has a context and a model there."""
    return min(torch.get_num_threads(), nodes, _WORKERS_PER_GPU * gpus or nodes)


def _federation(nodes: int, gpus: int) -> str:
    cores, workers = torch.get_num_threads(), _workers(nodes, gpus)
    share = math.floor(1000 / math.ceil(workers / gpus)) / 1000 if gpus else 0.0
    return (
        f"num-supernodes={nodes} init-args-num-cpus={cores // workers * workers} "
        f"client-resources-num-cpus={cores // workers} client-resources-num-gpus={share}"
    )


def simulate(app: Path, federation: str, env: dict[str, str]) -> None:
    """`flwr run`, which exits with 0 even when the run fails; so its status is read afterwards."""
    command = ["flwr", "run", str(app), "--stream", "--federation-config", federation]
    if _start(command, env=env).wait():
        raise FedsketchError("flwr run failed")
    deadline = time.monotonic() + _START_SECONDS
    while True:
        listing, _ = _start(["flwr", "ls", "--format", "json"], env=env, stdout=subprocess.PIPE).communicate()
        latest = max(json.loads(listing)["runs"], key=lambda run: run["pending-at"])
        if latest["status"] == "finished:completed":
            return
        if latest["status"].startswith("finished") or time.monotonic() > deadline:
            details = str(latest["status-details"]).strip().splitlines() or [""]
            raise FedsketchError(f"the Flower run ended as {latest['status']}: {details[-1]}")


@contextlib.contextmanager
def _stopping_between_rounds(journal: Path, stop: Path) -> Iterator[None]:
    """Once rounds have begun, the first Ctrl-C or SIGTERM lets one finish. Any other ends the simulation at once."""

    def size() -> int:
        return journal.stat().st_size if journal.exists() else 0

    def ask(*_: object) -> None:
        if size() == before or stop.exists():
            raise KeyboardInterrupt
        stop.touch()
        print("fedsketch: stopping when this round is done; Ctrl-C again does not wait", file=sys.stderr)

    before = size()
    handlers = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run(settings: Settings) -> None:
    job = prepare(settings, "flower")  # a bad setting is refused here, and not half a minute later
    if job.resumes and (job.out / SUMMARY).exists():
        print(f"The run in {job.out} is already finished.")
        return
    # Flower's processes start elsewhere, so paths must not be relative.
    settings = job.settings
    paths = {name: getattr(settings, name) for name in PATHS} | {"out": job.out}
    names_code = ":" in settings.task + settings.partition + settings.method + settings.optimizer
    settings = settings.model_copy(update={name: path.resolve() for name, path in paths.items() if path})
    if settings.ledger:
        os.environ[LEDGER_VARIABLE], settings = str(settings.ledger), settings.model_copy(update={"ledger": None})
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd()) * names_code])
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the clean-up runs
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if settings.device.startswith("cuda:"):  # Ray hands out the GPUs that it sees, and renumbers them
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[int(settings.device.removeprefix("cuda:"))]
        settings, gpus = settings.model_copy(update={"device": "cuda"}), 1
    out, nodes = job.out, min(job.task.clients, _MOST_NODES)
    del job
    if gpus:  # the server is one more process on a card, and this one gives its copy of the model back
        os.environ.setdefault(SHARERS_VARIABLE, str(1 + math.ceil(_workers(nodes, gpus) / gpus)))
        gc.collect()
        torch.cuda.empty_cache()
    with superlink() as env:
        app = Path(env["HOME"]) / "app"
        app.mkdir()
        module = "fedsketch.engines.flower.apps"
        flower = {
            "publisher": "fedsketch",
            "components": {"serverapp": f"{module}:server", "clientapp": f"{module}:client"},
            "config": settings.as_mapping(),
        }
        project = {"name": "simulation", "version": __version__, "description": "fedsketch", "license": "MIT"}
        text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": flower}}})
        (app / "pyproject.toml").write_text(text, encoding="utf-8")
        stop = Path(env[STOP_VARIABLE])
        with _stopping_between_rounds(out / JOURNAL, stop):
            simulate(app, _federation(nodes, gpus), env)
        if stop.exists() and not (out / SUMMARY).exists():
            raise KeyboardInterrupt
