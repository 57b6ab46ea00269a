"""The orthonormal DCT-II of each row of a float64 array, and its inverse.

A table's length is whatever its layout gives, and often has a large prime factor. SciPy then takes about ten times as
long as for a round length. Here the transform is a Fourier transform of half as many outputs (Makhoul 1980), and that a
convolution with a chirp (Bluestein 1970), which halves the time.
"""

import functools
import math

import numpy as np
from scipy import fft

_CHIRPED = range(1 << 10, 1 << 21)  # lengths that are worth the plan, and whose plan is small
_SMALL_PRIMES = math.factorial(200)  # SciPy is faster if these are all of a length's factors


def dct(x: np.ndarray) -> np.ndarray:
    plan = _plan(x.shape[-1])
    return plan.forward(x) if plan else fft.dct(x, norm="ortho")


def idct(y: np.ndarray) -> np.ndarray:
    plan = _plan(y.shape[-1])
    return plan.backward(y) if plan else fft.idct(y, norm="ortho")


class _Fourier:
    """The first `outputs` values of the Fourier transform of length `period`, of `inputs` values and then zeros."""

    def __init__(self, inputs: int, outputs: int, period: int) -> None:
        places = np.arange(max(inputs, outputs), dtype=np.int64)
        chirp = np.exp(-1j * np.pi / period * (places**2 % (2 * period)))
        kernel = np.zeros(fft.next_fast_len(inputs + outputs - 1, real=True), complex)
        kernel[:outputs], kernel[:-inputs:-1] = chirp[:outputs].conj(), chirp[1:inputs].conj()
        self._before, self._after, self._spectrum = chirp[:inputs], chirp[:outputs], fft.fft(kernel)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        padded = np.empty((*z.shape[:-1], len(self._spectrum)), complex)
        np.multiply(z, self._before, out=padded[..., : z.shape[-1]])
        padded[..., z.shape[-1] :] = 0
        spectrum = fft.fft(padded, overwrite_x=True)
        spectrum *= self._spectrum
        return fft.ifft(spectrum, overwrite_x=True)[..., : len(self._after)] * self._after


class _Odd:
    """Take the Fourier transform of the even places, followed by the odd ones backwards, and turn its value k by a
    quarter of k / size of a circle. Its real part is then the cosines' value k, and minus its imaginary part value -k.
    """

    def __init__(self, size: int) -> None:
        self._size, self._half = size, size // 2 + 1
        self._turns = np.exp(-0.5j * np.pi / size * np.arange(self._half)) * math.sqrt(2 / size)
        self._turns[0] /= math.sqrt(2)
        self._prepare()

    def _prepare(self) -> None:
        self._there = _Fourier(self._size, self._half, self._size)
        self._back = _Fourier(self._half, self._size, self._size)

    def _turned(self, v: np.ndarray) -> np.ndarray:
        return self._there(v) * self._turns

    def _transposed(self, conjugate: np.ndarray) -> np.ndarray:
        return self._back(conjugate * self._turns).real

    def forward(self, x: np.ndarray) -> np.ndarray:
        turned = self._turned(np.concatenate([x[..., ::2], x[..., 1::2][..., ::-1]], -1))
        return np.concatenate([turned.real, -turned.imag[..., self._size - self._half : 0 : -1]], -1)

    def backward(self, y: np.ndarray) -> np.ndarray:
        """The transpose of each step of `forward`, from the last to the first."""
        conjugate, x, evens = y[..., : self._half].astype(complex), np.empty(y.shape), (self._size + 1) // 2
        conjugate.imag[..., self._size - self._half : 0 : -1] = y[..., self._half :]
        v = self._transposed(conjugate)
        x[..., ::2], x[..., 1::2] = v[..., :evens], v[..., : evens - 1 : -1]
        return x


class _Even(_Odd):
    """Neighbours go in as one complex number, and the two halves of the result are then told apart by symmetry."""

    def _prepare(self) -> None:
        pairs, shift = self._size // 2, 1j * np.exp(-2j * np.pi / self._size * np.arange(self._half))
        self._own, self._mirrored = self._turns * (1 - shift) / 2, self._turns * (1 + shift) / 2
        self._there, self._back = _Fourier(pairs, self._half, pairs), _Fourier(self._half, pairs, pairs)

    def _turned(self, v: np.ndarray) -> np.ndarray:
        z = self._there(v.view(complex))
        return self._own * z + self._mirrored * z[..., ::-1].conj()

    def _transposed(self, conjugate: np.ndarray) -> np.ndarray:
        return self._back(self._own * conjugate + (self._mirrored * conjugate)[..., ::-1].conj()).conj().view(float)


@functools.lru_cache(maxsize=2)
def _plan(size: int) -> _Odd | None:
    if size not in _CHIRPED or _SMALL_PRIMES % size == 0:
        return None
    return _Odd(size) if size % 2 else _Even(size)
