"""Reads and writes a checkpoint's file, which may be the only record of the budget."""

import contextlib
import fcntl
import os
import pickle
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

Destination = str | os.PathLike[str] | IO[bytes]

_DRAFT_SUFFIX = ".jaxattn-draft"


def write(contents: dict[str, Any], destination: Destination, options: dict[str, Any]) -> None:
    """Writes a path atomically, through a draft file that is then renamed."""
    try:
        if not isinstance(destination, str | os.PathLike):
            _save(contents, destination, options)
            return
        path = Path(destination).resolve()
        _remove_abandoned_drafts(path)
        with _locked_draft(path.parent) as file:
            _save(contents, file, options)
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
    except OSError as error:
        cause = f"cannot save the checkpoint: {error.strerror or error}"
        raise OSError(error.errno, cause, _name_of(destination)) from error


def read(source: Destination, options: dict[str, Any]) -> Any:
    try:
        return torch.load(source, **{"map_location": "cpu", **options})
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"the checkpoint {_name_of(source)} is damaged, or holds more than tensors and plain "
            "values; if you trust it, pass torch_load_kwargs={'weights_only': False}"
        ) from error
    except (RuntimeError, OSError, EOFError, LookupError, UnicodeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or getattr(error, "filename", None):
            raise  # These say already what is wrong, and with which file.
        raise ValueError(
            f"cannot read the checkpoint {_name_of(source)}, which may be truncated or damaged: "
            f"{error!r}"
        ) from error


def _name_of(file: Destination) -> str:
    return str(file if isinstance(file, str | os.PathLike) else getattr(file, "name", file))


def _save(contents: dict[str, Any], file: IO[bytes], options: dict[str, Any]) -> None:
    try:
        torch.save(contents, file, **options)
    except RuntimeError as error:
        # After a write has failed, torch fails again to close its archive, which hides the cause.
        if isinstance(error.__context__, OSError | KeyboardInterrupt):
            raise error.__context__ from None
        raise


@contextlib.contextmanager
def _locked_draft(folder: Path) -> Iterator[IO[bytes]]:
    """Opens a new hidden file. Its lock shows that it is in use, and ends with the process."""
    while True:
        draft = folder / f".{secrets.token_hex(8)}{_DRAFT_SUFFIX}"
        try:
            with draft.open("xb") as file:
                with contextlib.suppress(OSError):  # Where there are no locks, nobody removes it.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # Another process may have removed it before it was locked.
                    yield file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(path: Path) -> None:
    """A process that is killed while it saves leaves its draft behind."""
    for draft in path.parent.glob(f".*{_DRAFT_SUFFIX}"):
        with contextlib.suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
