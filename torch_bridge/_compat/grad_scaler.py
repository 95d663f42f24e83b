"""Wraps methods of torch's `GradScaler` class, for as long as some object needs that."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.amp import GradScaler

from torch_bridge._compat.hooks import member

Method = Callable[..., Any]


class ScalerPatch:
    """Other libraries may wrap or restore the same methods at any time.

    So this never restores a remembered state. It only adds a wrapper on top of what it finds, or
    takes its own off the top. One that lies buried under another's does nothing without owners,
    and removes itself when it is next called after it has been uncovered.
    """

    def __init__(self, interceptors: Mapping[str, Method]) -> None:
        """Each interceptor is called with the method that it wraps, and then its arguments."""
        self._interceptors, self._owners = interceptors, set[object]()
        self._wrapped = weakref.WeakKeyDictionary[Method, Method]()  # By our wrapper of it.
        self._lock = threading.RLock()  # A collection of garbage may release an owner within it.

    def keep_for(self, owner: object) -> None:
        token = object()
        weakref.finalize(owner, self._release, token).atexit = False
        self._owners.add(token)
        self.refresh()

    def refresh(self) -> None:
        """Puts our wrappers outermost if there are owners, and otherwise takes them off."""
        with self._lock:
            for name in self._interceptors:
                method: Any = getattr(GradScaler, name, None)
                if self._owners and method and method not in self._wrapped:
                    setattr(GradScaler, name, self._wrap(name, method))
                while not self._owners and method in self._wrapped:
                    setattr(GradScaler, name, method := self._wrapped[method])

    def require_complete(self) -> None:
        """Raises if torch's class lacks a method. Until a scaler is used, that does no harm."""
        for name in self._interceptors:
            member("torch", GradScaler, name)

    def _release(self, token: object) -> None:
        self._owners.discard(token)
        self.refresh()

    def _wrap(self, name: str, method: Method) -> Method:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._owners:
                return self._interceptors[name](method, *args, **kwargs)
            self.refresh()
            return method(*args, **kwargs)

        self._wrapped[wrapper] = method
        return wrapper
