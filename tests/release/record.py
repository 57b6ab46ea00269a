"""Records a release: `python -m tests.release.record CHECKOUT`, from the root of this repository.

It imports fedsketch from CHECKOUT and writes the folder tests/release/VERSION, which must not exist yet.
"""

import argparse
import contextlib
import shutil
import sys
import tempfile
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of the release, as from git worktree add")
    checkout = parser.parse_args().checkout.resolve()
    sys.path.insert(0, str(checkout))
    import fedsketch

    if Path(fedsketch.__file__).parents[1] != checkout:
        parser.error(f"{checkout} holds no fedsketch")
    if (target := Path(__file__).resolve().parent / fedsketch.__version__).exists():
        parser.error(f"{target} exists, and what a release wrote never changes")
    from tests.release import recording

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        recording.record_all()
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("events.out.*", ".lock"))


if __name__ == "__main__":
    main()
