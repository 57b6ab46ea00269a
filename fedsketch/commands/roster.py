"""`fedsketch roster`: shows a roster, or changes a server's."""

from collections.abc import Sequence
from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.federation.roster import ROSTER, Card, Roster, checked, read


def main(
    path: Path, add: Sequence[Path] = (), replace: Sequence[Path] = (), remove: Sequence[str] = (), address: str = ""
) -> None:
    file = path / ROSTER if (path := path.expanduser()).is_dir() else path
    before = read(Roster, file)
    sites = {card.name: card for card in before.sites}
    for name in remove:
        if not sites.pop(name, None):
            raise FedsketchError(f"the roster has no site {name}: it has {', '.join(before.names)}")
    for files, is_listed, advice in ((add, False, "--replace changes its key"), (replace, True, "--add adds it")):
        for card in (read(Card, each.expanduser()) for each in files):
            if (card.name in sites) != is_listed:
                raise FedsketchError(
                    f"the roster {'has no' if is_listed else 'already has a'} site {card.name}: {advice}"
                )
            sites[card.name] = card
    values = {"address": address or before.address, "server": before.server, "sites": list(sites.values())}
    if (members := checked(Roster, values, "cannot change the roster")) != before:
        members.write(file)
        print(f"Changed {file}. Send it to each site, and start the server again.")
    print(f"Server       {members.server.name} at {members.address}")
    print(f"Sites        {', '.join(members.names)}")
    print(f"Fingerprint  {members.fingerprint}")
