"""Finds the images in a folder, and reads their splits and classes from its subfolders' names."""

import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

_SPLITS = {
    "train": {"train", "training"},
    "validation": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
# Beside hidden files, this is what operating systems and network drives leave in folders.
_CLUTTER = {
    *("__macosx", "__pycache__", "lost+found"),
    *("thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"),
}


class File(NamedTuple):
    path: Path
    name: str  # Relative to the folder that the user gave.
    class_name: str  # Empty for an image outside any class folder.
    label: int | None


def find_splits(root: Path) -> dict[str, list[File]]:
    """The files of the "train", "validation" and "test" splits that exist, in that order.

    A folder without splits is all "train". A label is the rank of its class folder's name among
    those of all splits, as in torchvision's `ImageFolder`. The files alternate between classes.
    """
    root = root.expanduser()
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    try:
        paths = list(_images_under(root, {root.resolve()}))
    except OSError as error:
        raise ValueError(f"cannot list {error.filename}: {error.strerror}") from None
    if not paths:
        raise ValueError(f"{root} holds no images")
    splits = {name: _classes(folder, paths) for name, folder in _split_folders(root, paths).items()}
    names = sorted({name for classes in splits.values() for name in classes if name})
    if names:
        print(f"classes: {', '.join(names)}")
    labels = {name: label for label, name in enumerate(names)}
    return {
        split: [
            File(path, str(path.relative_to(root)), name, None if "" in classes else labels[name])
            for turn in itertools.zip_longest(*classes.values())
            for name, path in zip(classes, turn, strict=True)
            if path
        ]
        for split, classes in splits.items()
    }


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name.lower() not in _CLUTTER
    )


def _images_under(folder: Path, ancestors: set[Path]) -> Iterator[Path]:
    """Follows symbolic links, except those that lead back to a folder on the way here."""
    for path in _entries(folder):
        if not path.exists():
            raise ValueError(f"{path} is a link to {path.readlink()}, which does not exist")
        if not path.is_dir():
            if Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN:
                yield path
            else:
                print(f"skipping {path}: Pillow does not read this kind of file", file=sys.stderr)
        elif any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            print(f"skipping {path}: it links to a folder that holds it", file=sys.stderr)
        else:
            yield from _images_under(path, ancestors | {path.resolve()})


def _split_folders(root: Path, paths: list[Path]) -> dict[str, Path]:
    parts = [path.relative_to(root).parts for path in paths]
    inside: dict[str, set[str]] = {part[0]: set() for part in parts if len(part) > 1}
    for folder, subfolder, *_ in (part for part in parts if len(part) > 2):
        inside[folder].add(subfolder)
    if len(inside) == 1 and all(len(part) > 2 for part in parts):
        return _split_folders(root / parts[0][0], paths)  # Unpacking an archive adds this level.
    kinds = {name: kind for name in inside if (kind := _split_named(name))}
    others = inside.keys() - kinds.keys()
    # A class may well be called "train", but then it holds no classes of its own.
    holds_classes = any(len(inside[name]) > 1 for name in kinds)
    is_split = holds_classes or (len(kinds) > 1 and not others)
    if is_split and len(set(kinds.values())) == len(kinds) and not any(map(inside.get, others)):
        for path in [*(x for x in paths if x.parent == root), *(root / x for x in sorted(others))]:
            print(f"skipping {path}: it is in no split", file=sys.stderr)
        found = {kind: root / name for name, kind in kinds.items()}
        return {kind: found[kind] for kind in _SPLITS if kind in found}
    plain_names = [name for name in inside if _is_only_a_splits_name(name)]
    share_subfolders = any(len(a & b) > 1 for a, b in itertools.combinations(inside.values(), 2))
    if holds_classes or len(plain_names) > 1 or share_subfolders:
        raise ValueError(
            f"cannot tell splits from classes in {root}, which holds {', '.join(inside)}. Arrange "
            "it as class/image, or as split/class/image with the splits train, val and test."
        )
    return {"train": root}


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _split_named(name: str) -> str | None:
    """The split that a name such as `Train`, `val2017`, `test_set` or `TestSet` stands for."""
    words = {re.sub("(set|data)$", "", word) for word in _words(name)}
    return next((split for split, names in _SPLITS.items() if words & names), None)


def _is_only_a_splits_name(name: str) -> bool:
    """True of `train`, `test_set` and `unlabeled`, but not of `test_tube`."""
    words = _words(name) - {"set", "data", "images"}
    return len(words) == 1 and bool(_split_named(name) or words & {"unlabeled", "unlabelled"})


def _classes(split: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """A split's images by class name. Those outside any class folder are under the empty name."""
    folders: dict[str, list[Path]] = {path.name: [] for path in _entries(split) if path.is_dir()}
    for path in paths:
        if path.is_relative_to(split):
            first, *rest = path.relative_to(split).parts
            folders.setdefault(first if rest else "", []).append(path)
    for name, images in folders.items():
        if not images:
            print(f"{split / name} holds no images; its label stays unused", file=sys.stderr)
    # macOS stores accented names in another Unicode form than other systems do.
    classes: dict[str, list[Path]] = {}
    for name, images in folders.items():
        classes.setdefault(unicodedata.normalize("NFC", name), []).extend(images)
    return classes
