"""Real images for the examples: scikit-learn's digits, CIFAR-10, or a folder of the user's."""

import itertools
import re
import sys
import tarfile
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from sklearn import datasets

CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"


class Example(NamedTuple):
    name: str
    image: Image.Image
    label: int | None


def load_digits(count: int | None = None) -> list[Example]:
    """The UCI handwritten digits of Alpaydin and Kaynak, as scikit-learn ships them."""
    digits = datasets.load_digits()
    if count and count > len(digits.images):
        raise ValueError(f"there are {len(digits.images)} digits, and {count} were asked for")
    pixels = (digits.images[:count] * (255 / 16)).astype(np.uint8)
    return [
        Example(f"digit #{i}", Image.fromarray(x).convert("RGB"), int(digits.target[i]))
        for i, x in enumerate(pixels)
    ]


def load_cifar10(archive: Path) -> tuple[list[Example], list[Example]]:
    """Krizhevsky's training and test images, from the binary archive. A missing one is fetched."""
    archive = archive.expanduser()
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        partial = archive.with_name(f"{archive.name}.partial")
        try:
            urllib.request.urlretrieve(CIFAR10_URL, partial)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise ValueError(f"cannot fetch {CIFAR10_URL} to {archive}: {error}") from None
        partial.replace(archive)
    splits: dict[str, list[Example]] = {"data": [], "test": []}
    try:
        with tarfile.open(archive) as files:
            for member in files:
                match = re.fullmatch(r"(data|test)_batch(_\d)?\.bin", Path(member.name).name)
                if match and (file := files.extractfile(member)):
                    rows = np.frombuffer(file.read(), np.uint8).reshape(-1, 1 + 3 * 32 * 32)
                    pixels = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                    splits[match[1]] += [
                        Example(f"{match[0]} #{i}", Image.fromarray(x), int(rows[i, 0]))
                        for i, x in enumerate(pixels)
                    ]
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        raise ValueError(f"cannot read {archive}: {error}") from None
    if not all(splits.values()):
        raise ValueError(f"{archive} is not CIFAR-10's binary version, which is at {CIFAR10_URL}")
    return splits["data"], splits["test"]


def load_folder(folder: Path, count: int | None = None, size: int | None = None) -> list[Example]:
    """Up to `count` images. If all are in subfolders, those are the classes, and take turns.

    With `size`, each is resized to that square as it is read.
    """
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
        Example(
            str(path.relative_to(folder)), _read(path, size), None if None in classes else label
        )
        for label, path in chosen
    ]


def _read(path: Path, size: int | None) -> Image.Image:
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
    image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image.resize((size, size)) if size else image
