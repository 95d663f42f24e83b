"""Recognises calls that read files, clocks or other outside state, which no guard can check."""

import os
import sys
import types
from typing import Any

from torch_bridge._per_sample.compiled.python import objects

LISTING_THE_ENVIRONMENT = type(os.environ).__iter__.__code__

# C functions, by their qualified names. `Random.seed` is here because it may read OS entropy.
_FROM_OUTSIDE = {
    *("open", "input", "fromfile", "stat", "lstat", "access", "listdir", "scandir"),
    *("urandom", "getrandom", "Random.seed"),
    *("datetime.now", "datetime.utcnow", "datetime.today", "date.today"),
}
# These packages pass what they read on to their caller. The three exceptions only read source code.
_RELAYING = (sys.stdlib_module_names | {"numpy"}) - {"inspect", "linecache", "traceback"}


def reads_from_outside(function: Any) -> bool:
    return function.__qualname__ in _FROM_OUTSIDE or function.__module__ == "time"


def call_by_the_user(frame: types.FrameType | None, name: str) -> str | None:
    """Returns the library function that the user called, and that led `frame` to call `name`.

    Returns None if the call comes from torch or jaxattn, such as to load a kernel.
    """
    while frame and (module := module_of(frame)).partition(".")[0] in _RELAYING:
        name, frame = frame.f_code.co_qualname, frame.f_back
    return None if frame is None or objects.is_library(module) else name


def module_of(frame: types.FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
