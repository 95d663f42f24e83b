"""Real images for the examples: scikit-learn's digits, or a folder of the user's."""

import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from sklearn import datasets


class Example(NamedTuple):
    name: str
    image: Image.Image
    label: int | None


def load_digits(count: int) -> list[Example]:
    """The UCI handwritten digits of Alpaydin and Kaynak, as scikit-learn ships them."""
    digits = datasets.load_digits()
    if count > len(digits.images):
        raise ValueError(f"there are {len(digits.images)} digits, and {count} were asked for")
    pixels = (digits.images[:count] * (255 / 16)).astype(np.uint8)
    return [
        Example(f"digit #{i}", Image.fromarray(x).convert("RGB"), int(digits.target[i]))
        for i, x in enumerate(pixels)
    ]


def load_folder(folder: Path, count: int) -> list[Example]:
    """Up to `count` images. If all are in subfolders, those are the classes, and take turns."""
    folder = folder.expanduser()
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    readable = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    classes: dict[str | None, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if not path.is_file() or any(part.startswith((".", "__MACOSX")) for part in parts):
            continue
        if path.suffix.lower() in readable:
            classes.setdefault(parts[0] if len(parts) > 1 else None, []).append(path)
        else:
            print(f"skipping {path}: Pillow does not read this kind of file", file=sys.stderr)
    if not classes:
        raise ValueError(f"{folder} holds no images")
    turns = itertools.zip_longest(*classes.values())
    chosen = [(label, path) for turn in turns for label, path in enumerate(turn) if path][:count]
    return [
        Example(str(path.relative_to(folder)), _read(path), None if None in classes else label)
        for label, path in chosen
    ]


def _read(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError(f"cannot read {path}: 32-bit pixels have no fixed range; save it as PNG")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
