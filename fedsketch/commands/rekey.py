"""`fedsketch rekey`: gives a site or a server new keys. A site's ledger and policy stay."""

from pathlib import Path

from fedsketch.config import policy
from fedsketch.errors import FedsketchError
from fedsketch.federation import roster


def main(folder: Path) -> None:
    folder = folder.expanduser()
    is_site, file = (folder / policy.FILE).exists(), folder / roster.ROSTER
    if not (is_site or file.exists()):
        raise FedsketchError(f"{folder} is neither a site's folder nor a server's")
    members = None if is_site else roster.read(roster.Roster, file)
    card = roster.new_keys(folder, roster.own_card(folder).stem)
    if members is None:
        print(f"Send {folder / f'{card.name}.card'} to the server's operator, for fedsketch roster --replace.")
        return
    members = members.model_copy(update={"server": card})
    members.write(file)
    print(f"Send {file} to each site. Its fingerprint is now {members.fingerprint}.")
