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
    """Keeps methods of `GradScaler` wrapped for as long as any owner is alive.

    Other libraries may wrap or restore the same methods at any time, so this never restores a saved
    state. It only adds its wrapper outermost, or removes it when it is outermost. With no owners, a
    wrapper inside another library's passes calls through, and removes itself on the first call
    after it has become outermost.
    """

    def __init__(self, interceptors: Mapping[str, Method]) -> None:
        """Each interceptor is called with the method that it wraps, and then its arguments."""
        self._interceptors, self._owners = interceptors, set[object]()
        # Maps each of our wrappers to the method that it wraps.
        self._wrapped = weakref.WeakKeyDictionary[Method, Method]()
        # It is reentrant, since garbage collection may release an owner.
        self._lock = threading.RLock()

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
        """Raises if `GradScaler` lacks one of the methods. That matters only once one is used."""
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
