"""Measures `fedsketch serve` and `fedsketch join`. Other flags are the job's settings.

python -m experiments.sites delay --tables sites/*.csv --task csv --label disease --classes no,yes   # as root
python -m experiments.sites speed --task fashion-mnist
python -m experiments.sites many --sites 32
python -m experiments.sites faults --kills 50
"""

import argparse
import json
import tempfile
from pathlib import Path

from experiments.sites import delay, faults, speed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("what", choices=["delay", "speed", "many", "faults"])
    parser.add_argument("--tables", type=Path, nargs="+", default=[], help="for delay: a file for each site")
    parser.add_argument("--ms", type=float, default=50, help="for delay: on each packet, in each direction")
    parser.add_argument("--sites", type=int, default=4, help="for speed and many")
    parser.add_argument("--kills", type=int, default=50, help="for faults")
    parser.add_argument("--keep", type=Path, help="a new folder for the parties' files and logs")
    flags, job = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (flags.keep or Path(temporary)).absolute()
        measures = {
            "delay": lambda: delay.measure(folder, flags.tables, job, flags.ms / 1000),
            "speed": lambda: speed.against_local(folder, flags.sites, job),
            "many": lambda: speed.many(folder, flags.sites),
            "faults": lambda: faults.measure(folder, flags.kills),
        }
        print(json.dumps(measures[flags.what](), indent=2))


if __name__ == "__main__":
    main()
