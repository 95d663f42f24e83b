"""Finds and loads the native libraries."""

import ctypes
import functools
import importlib.metadata
from pathlib import Path


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message says why."""


@functools.cache
def folder() -> Path:
    """Returns the folder with the libraries and, under `include`, the CUDA kernels' sources."""
    beside = Path(__file__).parents[1] / "_lib"
    if beside.is_dir():
        return beside
    # An editable install, or a checkout in the working directory that hides the installed package.
    for distribution in importlib.metadata.distributions(name="jaxattn"):
        return Path(str(distribution.locate_file("jaxattn/_lib")))
    return beside


@functools.cache
def load(name: str, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(folder() / f"libjaxattn_{name}.so"), mode)
    except OSError as error:
        advice = "install jaxattn with pip, or run `make build` in a checkout"
        raise UnavailableError(f"its library did not load ({error}); {advice}") from error
