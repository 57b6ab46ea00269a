"""Opens one picture, and brings it to 8 bits a channel."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from fedsketch.errors import FedsketchError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
_WHITE_IS_ZERO, _SIGNED = 0, 2  # in a TIFF file's tags
_DARK = 2**14  # a 16-bit picture below this most likely comes from a sensor with fewer bits


class Pictures:
    """Reads pictures upright, and on white where they are transparent. A 16-bit file uses its lowest `bits` bits."""

    def __init__(self, bits: int | None = None) -> None:
        self._bits = bits
        self._brightest: tuple[int, Path | None] = 0, None  # among the 16-bit files

    def open(self, path: Path) -> Image.Image:
        try:
            with Image.open(path, formats=_FORMATS) as file:
                tags = dict(getattr(file, "tag_v2", {}))
                image = ImageOps.exif_transpose(file)
            if image.mode == "LAB":
                image = image.convert("RGB")
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
            raise FedsketchError(f"cannot read the picture {path}: {error}") from None
        if image.mode.startswith("I;16"):
            return self._shallow(path, np.asarray(image), tags)
        if image.mode in ("I", "F"):
            kind = "signed" if tags.get(SAMPLEFORMAT) == (_SIGNED,) and tags.get(BITSPERSAMPLE) == (16,) else "32-bit"
            raise FedsketchError(f"{path} has {kind} pixels of unknown range: save it with 8 or 16 bits, unsigned")
        if image.has_transparency_data:
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image

    def _shallow(self, path: Path, pixels: np.ndarray, tags: dict) -> Image.Image:
        bits = self._bits or 16
        if tags.get(BITSPERSAMPLE) == (12,):
            bits = 12
        elif (brightest := int(pixels.max())) > self._brightest[0]:
            self._brightest = brightest, path
        levels = np.minimum(pixels >> (bits - 8), 255).astype(np.uint8)
        return Image.fromarray(255 - levels if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else levels)

    def warn(self) -> None:
        """Tells the operator if the 16-bit pictures so far do not suit `bits`. No picture's scale is ever guessed."""
        value, path = self._brightest
        if value >= 2**self._bits if self._bits else 0 < value < _DARK:
            outcome = "its brightest parts are cut off" if self._bits else "it may be read as nearly black"
            warnings.warn(
                f"{path}, the brightest 16-bit picture, reaches {value}, so {outcome}: "
                f"put bits = {max(8, value.bit_length())} in the schema, or what the sensor has",
                stacklevel=1,
            )
