"""The ways to make a sum private, by who adds the noise. Private."""

from fedsketch.privacy.mechanisms.base import Mechanism
from fedsketch.privacy.mechanisms.central import CentralNoise
from fedsketch.privacy.mechanisms.plain import LocalNoise, NoNoise
from fedsketch.privacy.mechanisms.shared import SharedNoise
from fedsketch.privacy.mechanisms.signed import SignedNoise

MECHANISMS: dict[str | None, type[Mechanism]] = {
    None: NoNoise,
    "server": CentralNoise,
    "worker": LocalNoise,
    "shared": SharedNoise,
    "signed": SignedNoise,
}

__all__ = ["MECHANISMS", "CentralNoise", "LocalNoise", "Mechanism", "SharedNoise", "SignedNoise"]
