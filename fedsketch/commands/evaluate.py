"""`fedsketch evaluate`."""

from pathlib import Path

from fedsketch.tasks.evaluation import evaluate


def main(run: Path, overrides: dict[str, str]) -> None:
    for name, value in evaluate(run.expanduser(), overrides).items():
        print(f"{name} {value:.6g}")
