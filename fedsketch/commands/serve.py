"""`fedsketch serve`."""

from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings, flag_name

_OF_SITES = ("data_dir", "client_column", "encoding", "ledger", "site")
_OF_OTHER_ENGINES = ("engine", "roster", "compressibility")


def main(folder: Path, settings: Settings, listen: str | None = None) -> None:
    for names, why in (
        (_OF_SITES, "each site says that in its site.toml"),
        (_OF_OTHER_ENGINES, "it is for fedsketch run"),
    ):
        if idle := [name for name in names if getattr(settings, name)]:
            raise FedsketchError(f"serve takes no {flag_name(idle[0])}: {why}")
    if not (folder := folder.expanduser()).is_dir():
        raise FedsketchError(f"there is no folder {folder}: make it with fedsketch init server")
    from fedsketch.engines.sites.logs import logging_to
    from fedsketch.engines.sites.server import serve

    with logging_to(folder / "serve.log"):
        serve(folder, settings, listen)
