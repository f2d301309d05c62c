"""Read a row's images: paths, data URLs, or the {bytes, path} structs of Hugging Face Parquet files."""

import base64
import re
from pathlib import Path
from typing import Any

from PIL.Image import DecompressionBombError, UnidentifiedImageError

from prmbook.config.columns import IMAGES
from prmbook.data.row_reader import Record
from prmbook.utils import images

MAX_IMAGES = 16  # per problem


def _list_image_cells(record: Record) -> list[tuple[str, Any]]:
    """Return (column, value) for each image. The value is the image's bytes if present, or else its text."""
    cells = []
    for column in ["image"] if record.options.get_mapped_columns("image") else IMAGES:
        value = record.get(column)
        if isinstance(value, str) and value.startswith("["):
            value = record.parse_value(value, column)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                item = item.get("bytes") or item.get("path") or item
            if item is not None:
                cells.append((column, item))
    # MathVista has each image twice: as bytes, and as a path that does not exist.
    return [pair for pair in cells if isinstance(pair[1], bytes)] or cells


def _read_content(record: Record, cell: Any) -> bytes:
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        raise ValueError("it is neither a path nor a file's bytes")
    if cell.startswith("data:"):
        return base64.b64decode(cell.partition(",")[2])
    if re.match(r"\w\w+://", cell):
        raise ValueError("no address is fetched. Download the image, and use its local path")
    path = record.path.parent / Path(cell.strip().replace("\\", "/"))
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    with path.open("rb") as file:
        return file.read(images.MAX_BYTES + 1)


def _read_pages(record: Record, column: str, cell: Any) -> list[bytes]:
    try:
        content = _read_content(record, cell)
        if len(content) > images.MAX_BYTES:
            raise ValueError(f"it is over the limit of {images.MAX_BYTES:,} bytes")
        return images.split_pages(content, MAX_IMAGES)
    except UnidentifiedImageError:
        record.fail(f"the image {cell!r:.60} in '{column}' is none of {', '.join(images.FORMATS)}.")
    except (ValueError, TypeError, OSError, SyntaxError, DecompressionBombError) as error:
        record.fail(f"the image {cell!r:.60} in '{column}' cannot be read: {error}.")


def attach_images(record: Record, problem: str) -> str:
    """Return `problem` with markers for the row's images, and add their contents to the row's ReadOptions."""
    if images.MARKER_START in problem:
        record.fail("the problem contains the non-character U+FDD8, which is reserved.")
    cells, image_store = _list_image_cells(record), record.options.images
    if not cells:
        return problem
    if image_store is None:
        setting = record.format_mapping(cells[0][0], "null")
        record.fail(f"it has an image in '{cells[0][0]}', and a grader reads text alone. {setting} ignores it.")
    if len(cells) > MAX_IMAGES:
        record.fail(f"it has {len(cells)} images, which is over the limit of {MAX_IMAGES}.")
    pages: dict[str, bytes] = {}
    for column, cell in cells:
        pages |= {images.hash_image(page): page for page in _read_pages(record, column, cell)}
    if len(pages) > MAX_IMAGES:
        record.fail(f"its images have {len(pages)} pages, which is over the limit of {MAX_IMAGES}.")
    image_store |= pages
    return images.add_image_markers(problem, pages)
