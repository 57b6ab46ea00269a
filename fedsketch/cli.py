"""The `fedsketch` command."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from fedsketch import __version__
from fedsketch.errors import FedsketchError
from fedsketch.protocol.settings import Settings, choices, is_switch, parse, read_file, spelled, unknown_setting

_ENGINES = {"local": "local", "flower": "flower.launcher", "mpi": "mpi"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FedsketchError(message)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of these settings; flags override it")
    for name, field in Settings.model_fields.items():
        flag, text = f"--{spelled(name)}", str(field.description)
        if is_switch(name):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            metavar = "|".join(choices(name)) or None
            text += "" if field.default is None else f" (default: {field.default})"
            parser.add_argument(flag, metavar=metavar, help=text)


def read_settings(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Settings:
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        raise unknown_setting(unknown[0].partition("=")[0])
    flags = {name: value for name, value in vars(namespace).items() if value is not None and name != "command"}
    config = flags.pop("config", None)
    return parse({} if config is None else read_file(Path(config)), flags)


def exit_code(work: Callable[[], None], speaks: Callable[[], bool] = lambda: True) -> int:
    try:
        work()
    except FedsketchError as error:
        if speaks():
            print(f"fedsketch: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(
            "fedsketch: interrupted; the rounds that began have spent their epsilon, and --resume goes on",
            file=sys.stderr,
        )
        return 130
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="fedsketch", description="Private federated training in few bytes.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"fedsketch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    add_settings(commands.add_parser("run", help="train a model", allow_abbrev=False))

    def work() -> None:
        settings = read_settings(parser, argv)
        importlib.import_module(f"fedsketch.engines.{_ENGINES[settings.engine or 'local']}").run(settings)

    return exit_code(work)
