"""The entry point for MPI: `mpirun -n 8 python -m fedsketch.client`, with the flags of `fedsketch run`."""

import sys

from fedsketch import cli, startup
from fedsketch.errors import FedsketchError


def _work() -> None:
    parser = cli.Parser(prog="mpirun -n N python -m fedsketch.client", allow_abbrev=False)
    cli.add_settings(parser)
    settings = cli.read_settings(parser, None)
    if settings.engine not in (None, "mpi"):
        raise FedsketchError(f"this command runs on MPI; for engine {settings.engine} use fedsketch run")
    with startup.importing():
        from fedsketch.engines import mpi

    mpi.run(settings)


def _is_first_rank() -> bool:
    """All ranks find the same bad flag, and one should say so."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return True
    return MPI.COMM_WORLD.Get_rank() == 0


if __name__ == "__main__":
    startup.claim_process()
    sys.exit(cli.exit_code(_work, _is_first_rank))
