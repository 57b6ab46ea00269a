"""What an aimed sketch knows of one parameter's gradients."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.sketch.spectrum import MadeUpSpectrum, Spectrum


@dataclass(frozen=True, eq=False)
class Aim:
    """The gradient's second moment, as `energy` times the Kronecker product of a matrix for each folded axis."""

    spectra: tuple[Spectrum, ...]  # for the first two axes, or as many as there are; each has a trace near 1
    energy: float
    _latest: dict[tuple, list[Tensor]] = field(default_factory=dict, init=False, repr=False)

    def made_up(self) -> "Aim":
        """One of the same shapes that favours no direction, and that the run's inputs have no say in."""
        empty = torch.zeros(0, dtype=torch.float64)
        return Aim(tuple(MadeUpSpectrum(x.vectors[:, :0], empty, 1.0) for x in self.spectra), 1.0)

    def bases(self, sides: tuple[int, ...], key: int) -> list[Tensor]:
        """One for each spectrum. Along them, a cell has variance 1. The parts of a round all ask for the same ones."""
        if (sides, key) not in self._latest:
            share = self.energy ** (-0.5 / len(self.spectra))
            self._latest.clear()
            with torch.autocast(self.spectra[0].vectors.device.type, enabled=False):
                self._latest[sides, key] = [
                    spectrum.basis(side, kernels.derive(key, axis)).mul_(share)
                    for axis, (spectrum, side) in enumerate(zip(self.spectra, sides, strict=False))
                ]
        return self._latest[sides, key]
