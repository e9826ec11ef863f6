"""Opens an image by its content, and gives it as a viewer shows it: upright, in RGB, and on white."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from omnijax.errors import InputError
from omnijax.media.sources import MAX_IMAGE_PIXELS, Source, check_pixels, digest_of, is_file, read_file

# Pillow knows more, but it hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # by EXIF's orientation. From 5 on, the sides change places.


class Pictures(NamedTuple):
    """Describes an image, or the frames that are taken from a video, before any is decoded."""

    count: int  # type: ignore[assignment]
    height: int
    width: int
    digest: bytes
    decode: Callable[[], Iterator[Image.Image]]

    def resized(self, height: int, width: int) -> Iterator[np.ndarray]:
        """Decodes each picture to uint8 [height, width, 3], with Pillow's bicubic filter."""
        for picture in self.decode():
            yield np.asarray(on_white(picture).resize((width, height), Image.Resampling.BICUBIC))


def open_image(source: Source) -> Pictures:
    """Opens a file, or takes a Pillow image or uint8 [height, width, 3]. Of an animation it takes the first frame."""
    if isinstance(source, Image.Image):
        check_pixels(source.height, source.width, MAX_IMAGE_PIXELS, "the image")
        with _refusing(b""):
            source = on_white(_turned(source, _orientation(source)))
    if not is_file(source):
        return from_array(np.asarray(source)[None], MAX_IMAGE_PIXELS, "an image must be uint8 [height, width, 3]")
    data = read_file(source)
    with _refusing(data), Image.open(io.BytesIO(data), formats=_FORMATS) as header:
        check_pixels(header.height, header.width, MAX_IMAGE_PIXELS, "the image")
        orientation = _orientation(header)
        width, height = header.size[::-1] if orientation >= 5 else header.size

    def decode() -> Iterator[Image.Image]:
        with _refusing(data), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            image.load()
            picture = on_white(_turned(image, orientation)).copy()
        yield picture

    return Pictures(1, height, width, digest_of(data), decode)


def from_array(frames: np.ndarray, most_pixels: int, rule: str) -> Pictures:
    """Takes uint8 [pictures, height, width], with 1, 3 or 4 channels or without that axis. `rule` is for errors."""
    if frames.dtype != np.uint8 or frames.ndim < 3 or frames.shape[3:] not in ((), (1,), (3,), (4,)) or not len(frames):
        shape = frames.shape[1:] if len(frames) == 1 else frames.shape
        raise InputError(f"{rule}, not {frames.dtype} {list(shape)}")
    frames = frames[..., 0] if frames.shape[3:] == (1,) else frames
    count, height, width = frames.shape[:3]
    check_pixels(height, width, most_pixels, "the picture")
    return Pictures(count, height, width, digest_of(frames), lambda: map(Image.fromarray, frames))


def on_white(image: Image.Image) -> Image.Image:
    """Returns an image in 8-bit RGB, with white behind whatever is transparent."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(image, mask=image)
    return white


def _orientation(image: Image.Image) -> int:
    """Returns how the image is to be turned. Viewers ignore a damaged note of that, and Pillow turns a TIFF itself."""
    with contextlib.suppress(Exception):
        # The base class reads only the header, where PNG's own method would decode the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in _UPRIGHT and image.format != "TIFF":
            return int(orientation)
    return 1


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


@contextlib.contextmanager
def _refusing(data: bytes) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise InputError(f"the image has more pixels than the limit of {MAX_IMAGE_PIXELS:,}") from None
    except Exception:  # A damaged file can make a decoder raise anything.
        if data[4:12] in _HEIC_BRANDS:
            raise InputError("HEIC images cannot be read; save the photo as JPEG") from None
        raise InputError("the file is damaged or is no image; JPEG, PNG, WebP, GIF, BMP, TIFF and AVIF work") from None
