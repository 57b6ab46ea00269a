"""`fedsketch run`."""

import importlib

from fedsketch.settings import Settings

_ENGINES = {"local": "local", "flower": "flower.launcher", "mpi": "mpi"}


def main(settings: Settings) -> None:
    importlib.import_module(f"fedsketch.engines.{_ENGINES[settings.engine or 'local']}").run(settings)
