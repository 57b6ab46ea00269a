"""Who is in a federation: each party's keys, its public card, and the roster of cards that operators compare."""

import base64
import datetime
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import pydantic
import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

from fedsketch.errors import FedsketchError
from fedsketch.federation.checkpoints import write_whole
from fedsketch.privacy.secure_sum import MOST_MEMBERS
from fedsketch.privacy.secure_sum.signed import Keyring, digest_of

FORMAT = 1
ROSTER, TLS_KEY, SIGNING_KEY = "roster.toml", "tls.key", "signing.key"
TLS_NAME = "party.fedsketch.invalid"  # in every certificate. A party is known by the whole certificate, not by a name
_YEARS = 20
_PEM = serialization.Encoding.PEM


class Stored(pydantic.BaseModel):
    """A TOML file with a format number."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def write(self, path: Path) -> None:
        write_whole(path, tomli_w.dumps({"format": FORMAT, **self.model_dump()}, multiline_strings=True).encode())


S = TypeVar("S", bound=Stored)


def read(kind: type[S], path: Path) -> S:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FedsketchError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if (version := values.pop("format", FORMAT)) != FORMAT:
        raise FedsketchError(f"{path} is in format {version!r}, and this release reads format {FORMAT}")
    return checked(kind, values, f"{path} is not a valid {kind.__name__.lower()}")


def checked(kind: type[S], values: dict[str, Any], what: str) -> S:
    try:
        return kind(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{part}: " for part in first["loc"])
        raise FedsketchError(f"{what}: {place}{first['msg'].removeprefix('Value error, ')}") from None


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,62}", name):
        raise ValueError("a name has up to 63 letters, digits, spaces, dots and hyphens")
    return name


def canonical(certificate: str | bytes) -> str:
    data = certificate.encode() if isinstance(certificate, str) else certificate
    return x509.load_pem_x509_certificate(data).public_bytes(_PEM).decode()


def _address(address: str) -> str:
    if (
        not (match := re.fullmatch(r"([A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", address))
        or not 0 < int(match[2]) < 2**16
    ):
        raise ValueError("give it as host:port, such as hub.example.org:8443")
    return address


class Card(Stored):
    """All that others need to know a party. It is public."""

    name: Annotated[str, pydantic.AfterValidator(_plain_name)]
    certificate: Annotated[str, pydantic.AfterValidator(canonical)]  # for TLS
    signing_key: str = pydantic.Field(pattern=r"^[0-9a-f]{64}$")  # Ed25519, for the secure sum


class Roster(Stored):
    """Sites are numbered in the order of their names."""

    address: Annotated[str, pydantic.AfterValidator(_address)]
    server: Card
    sites: list[Card] = pydantic.Field(min_length=1, max_length=MOST_MEMBERS)

    @pydantic.model_validator(mode="after")
    def _distinct_and_in_order(self) -> Self:
        cards = [self.server, *self.sites]
        for what, values in (
            ("name", [x.name.casefold() for x in self.sites]),
            ("key", [x.certificate for x in cards]),
            ("key", [x.signing_key for x in cards]),
        ):
            if len(set(values)) < len(values):
                raise ValueError(f"two of its cards have the same {what}")
        self.sites.sort(key=lambda card: card.name)
        return self

    @property
    def names(self) -> list[str]:
        return [card.name for card in self.sites]

    @property
    def fingerprint(self) -> str:
        """160 bits of a hash of all the cards. The address is left out, since nothing is trusted for being there."""
        parts = (
            x.encode() for card in (self.server, *self.sites) for x in (card.name, card.certificate, card.signing_key)
        )
        letters = base64.b32encode(digest_of(b"fedsketch roster 1", *parts)[:20]).decode()
        return "-".join(re.findall("....", letters))

    def keyring(self, identity: "Identity | None" = None) -> Keyring:
        own = {self.place_of(identity): identity.signing_key} if identity else {}
        return Keyring([bytes.fromhex(card.signing_key) for card in self.sites], own)

    def place_of(self, identity: "Identity") -> int:
        if identity.card in self.sites:
            return self.sites.index(identity.card)
        name = identity.card.name
        problem = f"has another key for {name}" if name in self.names else f"does not list {name}"
        raise FedsketchError(f"the roster {problem}: send {name}.card to the server's operator, and get a new roster")


class Identity:
    """A party's own keys, which never leave its folder."""

    def __init__(self, folder: Path) -> None:
        self.card = read(Card, own := own_card(folder))
        try:
            self.tls_key = (folder / TLS_KEY).read_bytes()
            tls_key = serialization.load_pem_private_key(self.tls_key, None)
            signing_key = serialization.load_pem_private_key((folder / SIGNING_KEY).read_bytes(), None)
        except (OSError, ValueError, TypeError) as error:
            raise FedsketchError(f"cannot read the keys in {folder}: {error}") from None
        fits = x509.load_pem_x509_certificate(self.card.certificate.encode()).public_key() == tls_key.public_key()
        if not (fits and isinstance(signing_key, Ed25519PrivateKey) and _hex(signing_key) == self.card.signing_key):
            raise FedsketchError(f"{own} is not the card of the keys in {folder}: run fedsketch rekey {folder}")
        self.signing_key = signing_key


def own_card(folder: Path) -> Path:
    """A server's folder may hold its sites' cards too."""
    cards = list(folder.glob("*.card"))
    if len(own := [card for card in cards if card.stem == folder.resolve().name] or cards) != 1:
        raise FedsketchError(f"{folder} does not hold one party's card and keys: make it with fedsketch init")
    return own[0]


def _hex(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def new_keys(folder: Path, name: str) -> Card:
    """Writes a party's private keys, for its owner alone, and its card."""
    tls_key, signing_key = ec.generate_private_key(ec.SECP256R1()), Ed25519PrivateKey.generate()
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _hex(signing_key))])
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=2)  # for clocks that are behind
    end = start + datetime.timedelta(days=365 * _YEARS)
    certificate = (
        x509.CertificateBuilder(subject, subject, tls_key.public_key(), x509.random_serial_number(), start, end)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(tls_key, hashes.SHA256())
    )
    values = {"name": name, "certificate": certificate.public_bytes(_PEM).decode(), "signing_key": _hex(signing_key)}
    card = checked(Card, values, f"cannot call a party {name!r}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for file, key in ((TLS_KEY, tls_key), (SIGNING_KEY, signing_key)):
        (folder / file).unlink(missing_ok=True)
        with open(folder / file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as opened:
            opened.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    card.write(folder / f"{name}.card")
    return card
