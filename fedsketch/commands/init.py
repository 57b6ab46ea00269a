"""`fedsketch init site` and `fedsketch init server`."""

import shutil
from pathlib import Path
from typing import Any

from fedsketch.config import policy
from fedsketch.errors import FedsketchError
from fedsketch.federation import roster
from fedsketch.privacy.ledger import Ledger, LedgerTerms


def main(role: str, folder: Path, **flags: Any) -> None:
    folder = folder.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FedsketchError(f"{folder} is not empty, and keys and ledgers are never overwritten: choose another name")
    try:
        (_site if role == "site" else _server)(folder, **flags)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)  # it was empty
        if isinstance(error, OSError):
            raise FedsketchError(f"cannot write to {folder}: {error.strerror}") from None
        raise


def _columns(data: Path, person: str | None, encoding: str | None) -> list[str]:
    """Those that all the tables have. None if the data is not tables."""
    from fedsketch.tasks.folders import entries, key
    from fedsketch.tasks.tables.header import looks_like_a_row
    from fedsketch.tasks.tables.sheets import SUFFIXES, column_names

    files = [file for file in (entries(data) if data.is_dir() else [data]) if file.suffix.lower() in SUFFIXES]
    headers = [column_names(file, [person] if person else [], encoding) for file in files]
    if person and not files:
        raise FedsketchError(f"person-column goes only with tables, and {data} holds none")
    if not person and headers and all(looks_like_a_row(header, headers) for header in headers):
        print(f"The first line of {files[0]} may be a row, and not a header. List the columns in site.toml yourself.")
        return []
    shared = [name for name in (headers or [[]])[0] if all(key(name) in map(key, header) for header in headers)]
    return [name for name in shared if key(name) != key(person or "")]


def _site(folder: Path, epsilon: float, delta: float = 1e-5, data_dir: Path | None = None, **flags: Any) -> None:
    values: dict[str, Any] = {name.replace("_", "-"): value for name, value in flags.items()} | {"epsilon": epsilon}
    values.setdefault("unit", "person" if "person_column" in flags else "example")
    if data_dir:
        if not (data_dir := data_dir.expanduser().resolve()).exists():
            raise FedsketchError(f"{data_dir} does not exist")
        values |= {
            "data-dir": str(data_dir),
            "columns": _columns(data_dir, flags.get("person_column"), flags.get("encoding")),
        }
    if "schema" in values:
        values["schema"] = str(values["schema"].expanduser().resolve())
    own = roster.checked(policy.Site, values, "cannot make this site")
    card = roster.new_keys(folder, folder.resolve().name)
    Ledger.create(folder / policy.LEDGER, LedgerTerms(epsilon, delta, own.unit, own.trust))
    own.write(folder / policy.FILE)
    print(f"Made the site {card.name}, with a limit of epsilon {epsilon:g} for each {own.unit} over all runs.")
    if own.columns:
        print(f"The server will be shown these column names: {', '.join(map(repr, own.columns))}.")
    print(f"Read {folder / policy.FILE}, which says what the site accepts.")
    print(f"Send {folder / f'{card.name}.card'} to the server's operator. All else in {folder} stays here.")


def _server(folder: Path, address: str, cards: list[Path]) -> None:
    sites = [roster.read(roster.Card, path.expanduser()) for path in cards]
    values = {"address": address, "server": roster.new_keys(folder, folder.resolve().name), "sites": sites}
    members = roster.checked(roster.Roster, values, "cannot make this roster")
    members.write(folder / roster.ROSTER)
    print(f"Made the server {members.server.name}, for the sites {', '.join(members.names)}.")
    print(f"Send {folder / roster.ROSTER} to each site. Its fingerprint, for the operators to compare:")
    print(members.fingerprint)
