"""Recognises the calls whose results come from outside the process, where no guard can look."""

import os
import sys
import types
from typing import Any

from torch_bridge._per_sample.compiled.python import objects

LISTING_THE_ENVIRONMENT = type(os.environ).__iter__.__code__

# Functions of C, by their qualified names. A new generator takes its seed from the system.
_FROM_OUTSIDE = {
    *("open", "input", "fromfile", "stat", "lstat", "access", "listdir", "scandir"),
    *("urandom", "getrandom", "Random.seed"),
    *("datetime.now", "datetime.utcnow", "datetime.today", "date.today"),
}
# These hand their caller what they read. The three that are left out only read source code.
_RELAYING = (sys.stdlib_module_names | {"numpy"}) - {"inspect", "linecache", "traceback"}


def reads_from_outside(function: Any) -> bool:
    return function.__qualname__ in _FROM_OUTSIDE or function.__module__ == "time"


def call_by_the_user(frame: types.FrameType | None, name: str) -> str | None:
    """Names the function by which a user's code has reached `name`, which `frame` is calling.

    Returns None if torch or jaxattn calls it for its own ends, as to load a kernel.
    """
    while frame and (module := module_of(frame)).partition(".")[0] in _RELAYING:
        name, frame = frame.f_code.co_qualname, frame.f_back
    return None if frame is None or objects.is_library(module) else name


def module_of(frame: types.FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
