"""`fedsketch run`."""

import importlib

from fedsketch import startup
from fedsketch.privacy import pld
from fedsketch.settings import Settings

_ENGINES = {"local": "local", "flower": "flower.launcher", "mpi": "mpi"}


def main(settings: Settings) -> None:
    name = _ENGINES[settings.engine or "local"]
    if startup.is_ours() and settings.privacy and name == "local":
        pld.start_accountant()
    with startup.importing():
        engine = importlib.import_module(f"fedsketch.engines.{name}")
    if name == "local":
        startup.will_need("fedsketch.reports.report", "fedsketch.kernels.cpu")
    engine.run(settings)
