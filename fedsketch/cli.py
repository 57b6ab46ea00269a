"""The `fedsketch` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from fedsketch import __version__, startup
from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings, choices, flag_name, is_switch, parse, read_file, unknown_setting

_TRUSTS = ("nobody", "secure-sum", "server")
_WITH_SETTINGS = ("run", "describe", "serve", "plan", "audit")
_OF_EVALUATE = ("task", "test_data", "data_dir", "encoding", "device")
# The headings of --help. Each begins at this field of `Settings`, and has those that follow it.
_TOPICS = {
    "task": "task and model",
    "data_dir": "your own files",
    "examples": "clients and partitions",
    "method": "compression",
    "privacy": "privacy",
    "rounds": "rounds and batches",
    "clients_per_round": "cohorts and local steps",
    "optimizer": "optimizer and seed",
    "engine": "running and results",
    "quorum": "faults and resuming",
}
NewCommand = Callable[[str, str], argparse.ArgumentParser]  # takes a name, and what the command does


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FedsketchError(message)


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Call this last: the usage line lists what the parser has so far, and one word for all the settings."""
    parser.usage = f"{parser.format_usage().removeprefix('usage: ').rstrip()} [--config FILE] [SETTINGS]"
    parser.epilog = "A default that is not shown follows from the task and the other settings: see docs/settings.md."
    parser.add_argument("--config", metavar="FILE", help="a TOML file of the settings below; flags override it")
    for name, field in Settings.model_fields.items():
        if name in _TOPICS:
            topic = parser.add_argument_group(_TOPICS[name])
        flag, text = f"--{flag_name(name)}", str(field.description)
        if is_switch(name):
            topic.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            metavar = "|".join(choices(name)) or None
            text += "" if field.default is None else f" (default: {field.default})"
            topic.add_argument(flag, dest=name, metavar=metavar, help=text)


def _flags(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> dict[str, Any]:
    namespace, unknown = parser.parse_known_args(argv)
    if unknown and getattr(namespace, "command", "run") not in _WITH_SETTINGS:
        raise FedsketchError(f"fedsketch {namespace.command} takes no {unknown[0].partition('=')[0]!r}")
    if unknown and not unknown[0].startswith("-"):
        raise FedsketchError(f"{unknown[0]!r} follows no flag that takes a value; a switch is --name or --no-name")
    if unknown:
        raise unknown_setting(unknown[0].partition("=")[0])
    return {name: value for name, value in vars(namespace).items() if value is not None}


def _settings(flags: dict[str, Any]) -> Settings:
    values = read_file(Path(flags["config"])) if "config" in flags else {}
    return parse(values, {name: value for name, value in flags.items() if name in Settings.model_fields})


def read_settings(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Settings:
    return _settings(_flags(parser, argv))


def exit_code(work: Callable[[], int | None], speaks: Callable[[], bool] = lambda: True, trains: bool = True) -> int:
    try:
        return work() or 0
    except FedsketchError as error:
        if speaks():
            print(f"fedsketch: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        spent = "; the rounds that began have spent their epsilon, and --resume goes on" * trains
        print(f"fedsketch: interrupted{spent}", file=sys.stderr)
        return 130


def _within(kind: type, low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must lie between {low} and {high}, not {text}")
        return value

    return number


def _add_deployment(command: NewCommand) -> None:
    roles = command("init", "make the keys and files of a site or a server").add_subparsers(dest="role", required=True)
    site = roles.add_parser("site", help="its keys, its ledger, site.toml and its public card", allow_abbrev=False)
    site.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder, whose name becomes the site's")
    limit, data = site.add_argument_group("privacy limit"), site.add_argument_group("the site's data")
    limit.add_argument("--epsilon", type=float, required=True, help="the ledger's limit, over all runs")
    limit.add_argument("--delta", type=float, help="the limit's delta (default: 1e-05)")
    limit.add_argument("--unit", choices=choices("unit"), help="what the limit protects (default: example, or person)")
    limit.add_argument("--trust", choices=_TRUSTS, help="whose noise counts beside the site's (default: secure-sum)")
    data.add_argument("--data-dir", type=Path, help="the file or folder that holds the site's data")
    data.add_argument("--person-column", help="the column that says whose each row is")
    data.add_argument("--encoding", help=Settings.model_fields["encoding"].description)
    data.add_argument("--schema", type=Path, help="for pictures, and models with a schema: the one that is accepted")
    server = roles.add_parser("server", help="its keys, and the roster of its sites", allow_abbrev=False)
    server.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder, whose name becomes the server's")
    server.add_argument("cards", type=Path, nargs="+", metavar="CARD", help="each site's public card")
    server.add_argument("--address", required=True, metavar="HOST:PORT", help="where the sites reach the server")

    serve = command("serve", "train a model with the sites of a roster, who need not trust this server")
    serve.add_argument("folder", type=Path, metavar="FOLDER", help="the server's, from fedsketch init server")
    serve.add_argument("--listen", metavar="HOST:PORT", help="where to listen (default: the roster's port)")
    add_settings(serve)

    join = command("join", "take part in a server's run with this site's own data")
    join.add_argument("folder", type=Path, metavar="FOLDER", help="the site's, from fedsketch init site")
    join.add_argument("roster_file", type=Path, metavar="ROSTER", help="roster.toml, from the server's operator")
    join.add_argument("--accept", action="store_true", help="take any run that fits site.toml, without asking")
    join.add_argument("--wait", action="store_true", help="after a run, wait for the next")
    join.add_argument("--check", action="store_true", help="test the data, the policy and the connection, and stop")

    roster = command("roster", "show a roster and its fingerprint, or change it")
    roster.add_argument("path", type=Path, metavar="FOLDER", help="the server's folder, or a roster.toml")
    roster.add_argument("--add", type=Path, nargs="+", metavar="CARD", help="new sites")
    roster.add_argument("--replace", type=Path, nargs="+", metavar="CARD", help="sites that have new keys")
    roster.add_argument("--remove", nargs="+", metavar="NAME", help="sites that leave")
    roster.add_argument("--address", metavar="HOST:PORT", help="the server's new address")

    rekey = command("rekey", "replace the keys of a site or a server")
    rekey.add_argument("folder", type=Path, metavar="FOLDER", help="the site's or the server's")


def _add_training(command: NewCommand) -> None:
    add_settings(command("run", "train a model, with simulated clients or on your own files"))
    add_settings(command("describe", "chart the columns of the clients' tables, from private histograms"))


def _add_checks(command: NewCommand) -> None:
    plan = command("plan", "show a run's noise, epsilons, bytes and sketch error, without training")
    plan.add_argument("--json", action="store_true", help="print them as JSON")
    add_settings(plan)

    audit = command("audit", "measure a lower bound on epsilon, and exit with 1 if it exceeds the claim")
    for flag, kind, default, text in (
        ("--trials", _within(int, 10, 10**7), 5000, "runs with the canary, and as many without"),
        ("--confidence", _within(float, 0.5, 0.999999999), 0.95, "the chance that all the bounds hold together"),
        ("--most-rounds", _within(int, 1, 10**4), 4, "a longer run is shortened to this"),
    ):
        audit.add_argument(flag, type=kind, default=default, help=f"{text} (default: {default})")
    add_settings(audit)

    ledger = command("ledger", "show a client's ledger, or with --epsilon make a new one")
    ledger.add_argument("file", type=Path, metavar="FILE", help="the ledger, which adds up the epsilon of all runs")
    ledger.add_argument("--epsilon", type=float, help="the limit, over all runs")
    ledger.add_argument("--delta", type=float, help="the limit's delta (default: 1e-05)")
    ledger.add_argument("--unit", choices=choices("unit"), help="what the limit protects (default: example)")
    ledger.add_argument(
        "--trust",
        choices=_TRUSTS,
        help="whose noise counts beside the client's own (default: nobody)",
    )

    command("doctor", "show the versions, and check and time the kernels, for a bug report")


def _add_results(command: NewCommand) -> None:
    predict = command("predict", "use a finished run's model on a table or on pictures")
    predict.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    predict.add_argument("data", type=Path, metavar="INPUT", help="a table, a picture, or a folder of pictures")
    predict.add_argument("--out", type=Path, metavar="FILE", help="the CSV file to write (default: print it)")
    predict.add_argument("--keep", metavar="NAMES", help="columns to copy to the result, separated by commas")
    predict.add_argument("--encoding", help="of a CSV file, such as cp1252 or utf-16 (default: utf-8)")

    evaluate = command("evaluate", "score a finished run's model on a test set")
    evaluate.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    for name in _OF_EVALUATE:
        evaluate.add_argument(f"--{flag_name(name)}", help=Settings.model_fields[name].description)

    rebuild = command("rebuild", "make a run's model from its tables, for predict and evaluate")
    rebuild.add_argument("tables", type=Path, metavar="FILE", help="the run's tables.safetensors")
    rebuild.add_argument("out", type=Path, metavar="FOLDER", help="a new folder for the model")
    for name in ("task", "model", "data_dir"):
        rebuild.add_argument(f"--{flag_name(name)}", help=Settings.model_fields[name].description)

    compare = command("compare", "show how finished runs differ in settings and results, with means over seeds")
    compare.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or one that holds runs")
    compare.add_argument("--csv", action="store_true", help="print the table as CSV, with every setting that differs")
    compare.add_argument("--plot", type=Path, metavar="FILE", help="draw quality against bytes, as .png, .pdf or .svg")
    compare.add_argument("--metric", metavar="NAME", help="what to plot (default: perplexity or accuracy, if any)")


def _parser() -> Parser:
    parser = Parser(
        prog="fedsketch",
        usage="fedsketch [-h] [--version] COMMAND ...",
        epilog="fedsketch COMMAND --help lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fedsketch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, prog="fedsketch", help=argparse.SUPPRESS)
    listing: dict[str, str] = {}  # argparse has no groups of commands

    def command(topic: str, name: str, text: str) -> argparse.ArgumentParser:
        listing[topic] = listing.get(topic, f"{topic}:") + f"\n  {name:<10}{text}"
        return commands.add_parser(name, description=text, allow_abbrev=False)

    _add_training(partial(command, "train"))
    _add_checks(partial(command, "check and account"))
    _add_results(partial(command, "use the results"))
    _add_deployment(partial(command, "train between organisations"))
    parser.description = "\n\n".join(["Private federated training in few bytes.", *listing.values()])
    return parser


def _dispatch(argv: Sequence[str]) -> int | None:
    """A command's module, and torch with it, loads only when the flags have passed."""
    flags = _flags(_parser(), argv)
    command = flags.pop("command")
    if command in ("serve", "join"):
        # These wait for each other, and torch's idle threads would spin meanwhile. gRPC's own log repeats ours.
        for name, value in (("OMP_WAIT_POLICY", "PASSIVE"), ("GRPC_VERBOSITY", "NONE")):
            os.environ.setdefault(name, value)
    if command == "evaluate":
        overrides = {name: flags.pop(name) for name in _OF_EVALUATE if name in flags}
        parse(overrides)
        flags["overrides"] = overrides
    elif command in _WITH_SETTINGS:
        own = {name: value for name, value in flags.items() if name not in (*Settings.model_fields, "config")}
        flags = own | {"settings": _settings(flags)}
    elif command == "ledger" and "epsilon" not in flags and (idle := sorted(flags.keys() - {"file"})):
        raise FedsketchError(f"--{idle[0]} goes only with --epsilon, for a new ledger: a ledger's terms never change")
    with startup.importing():
        module = importlib.import_module(f"fedsketch.commands.{command}")
    return module.main(**flags)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        startup.claim_process()
    words = list(sys.argv[1:] if argv is None else argv)
    return exit_code(lambda: _dispatch(words), trains=words[:1] in (["run"], ["describe"]))
