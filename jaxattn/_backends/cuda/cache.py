"""Keeps compiled kernels on disk. If an entry cannot be read or written, it is compiled again."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from jaxattn._backends import native

_CHECKSUM_BYTES = 32


@functools.cache
def headers() -> dict[str, bytes]:
    """The kernels' sources, by the name that includes them."""
    root = native.folder() / "include"
    files = sorted(path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def digest(*ingredients: object) -> str:
    """Returns a cache key that hashes `ingredients` and all of the kernels' headers."""
    return hashlib.sha256(repr((ingredients, headers())).encode()).hexdigest()


def folder() -> Path | None:
    if chosen := os.environ.get("JAXATTN_CACHE_DIR"):
        return Path(chosen).expanduser()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxattn"
    except RuntimeError:  # No home directory.
        return None


def load_or_build(name: str, build: Callable[[], bytes]) -> bytes:
    root = folder()
    if root is None:
        return build()
    with contextlib.suppress(OSError):
        entry = (root / name).read_bytes()
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(name, content):
            return content
    content = build()
    with contextlib.suppress(OSError):
        _write_atomically(root / name, _checksum(name, content) + content)
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    # Processes that race each rename a whole file into place, so none needs a lock.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        draft = Path(staging) / path.name
        draft.write_bytes(content)
        draft.replace(path)
