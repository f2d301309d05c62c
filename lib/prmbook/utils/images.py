"""A problem's images. Each is represented at the start of the problem's text by a marker that holds its digest.

Everything that is keyed by a problem's text, such as seeds, cached replies and shards, is thus keyed by its images too.
"""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from io import BytesIO
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, ImageSequence
lazy import numpy as np

from prmbook.errors import PrmbookError

Images = Mapping[str, bytes]  # each file's content, by its digest
# A marker is delimited by Unicode non-characters, which are reserved for such internal use.
MARKER_START, MARKER_END = "\ufdd8", "\ufdd9"
_MARKER = re.compile(f"{MARKER_START}([0-9a-f]{{16}}){MARKER_END}")
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_BYTES, MAX_PIXELS = 2**25, 2**26
MAX_PHOTO_PNG_BYTES, JPEG_QUALITY = 2**18, 90


def hash_image(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def add_image_markers(problem: str, names: Iterable[str]) -> str:
    return "".join(f"{MARKER_START}{name}{MARKER_END}" for name in names) + problem


def find_image_names(problem: str) -> list[str]:
    return _MARKER.findall(problem)


def strip_image_markers(problem: str) -> str:
    return _MARKER.sub("", problem)


def select_problem_images(problems: Iterable[str], images: Images) -> dict[str, bytes]:
    return {name: images[name] for problem in problems for name in find_image_names(problem)}


def read_stored_images(problems: Iterable[str], directory: Path) -> dict[str, bytes]:
    """Read the images of `problems` from `directory`, where each file is named by its digest."""
    images = {}
    for name in find_image_names("".join(problems)):
        path = directory / name
        images[name] = path.read_bytes() if path.is_file() else b""
        if hash_image(images[name]) != name:
            raise PrmbookError(f"The image {path} is missing or changed. Run the study's file again.")
    return images


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale float or 32-bit pixels, which have no fixed white level. Pillow would clip them to 0 to 255."""
    pixels = np.asarray(image)
    if image.mode == "I" and image.getexif().get(ExifTags.Base.SampleFormat, 1) == 1:
        pixels = pixels.view(np.uint32)  # Pillow loads unsigned samples as signed
    if not np.isfinite(pixels).all():
        raise ValueError("it has pixels that are NaN or infinite")
    black, white = float(pixels.min()), float(pixels.max())
    for nominal_white in (1, 2**8 - 1, 2**16 - 1, 2**32 - 1):
        if black >= 0 and nominal_white / 4 <= white <= nominal_white:
            black, white = 0, nominal_white
            break
    levels = (pixels.astype(np.float64) - black) * 255 / (white - black or 1)
    return Image.fromarray(levels.round().astype(np.uint8))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
    if image.mode.startswith("I;16"):
        image = image.point(lambda grey: grey / 256)  # converting would clip it to white
    elif image.mode in ("I", "F"):
        image = _scale_to_8_bits(image)  # Pillow has rotated a TIFF on loading it
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def open_image(content: bytes) -> Image.Image:
    """Decode `content` to RGB, with its EXIF rotation applied and transparent areas white."""
    return _convert_to_rgb(Image.open(BytesIO(content), formats=FORMATS))


def split_pages(content: bytes, max_pages: int) -> list[bytes]:
    """Return `[content]`, or a PNG for each page of a multi-page TIFF. Raise unless every page can be decoded."""
    image = Image.open(BytesIO(content), formats=FORMATS)
    # The further frames of a camera's JPEG (MPO) are previews and depth maps.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        _convert_to_rgb(image)
        return [content]
    if image.format != "TIFF":
        raise ValueError("it is an animation. Save the frames that the problem needs as separate images")
    pages: list[bytes] = []
    for page in ImageSequence.Iterator(image):
        is_thumbnail = pages and page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
        if is_thumbnail:
            continue
        if len(pages) == max_pages:
            raise ValueError(f"it is over the limit of {max_pages} pages")
        pages.append(to_png(_convert_to_rgb(page)))
    return pages


def to_png(image: Image.Image) -> bytes:
    buffer = BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _is_lossy(content: bytes) -> bool:
    image = Image.open(BytesIO(content), formats=FORMATS)
    if image.format == "WEBP":
        return content[12:16] != b"VP8L"  # the chunk that a plain lossless file opens with
    return image.format in ("JPEG", "MPO") or image.info.get("compression") == "jpeg"


def to_data_url(content: bytes, longest_side: int | None = None) -> str:
    """Re-encode the pixels as a data URL, so that metadata such as GPS location reaches no server or report."""
    image = open_image(content)
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    payload, media_type = to_png(image), "image/png"
    if len(payload) > MAX_PHOTO_PNG_BYTES and _is_lossy(content):  # a photo's PNG is several times its file's size
        buffer = BytesIO()
        image.save(buffer, "JPEG", quality=JPEG_QUALITY)
        payload, media_type = buffer.getvalue(), "image/jpeg"
    return f"data:{media_type};base64,{base64.b64encode(payload).decode()}"
