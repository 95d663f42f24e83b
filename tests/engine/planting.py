"""Changes a library as a new release of it might."""

import contextlib
import importlib
import inspect
import re
import textwrap

import pytest

from torch_bridge._compat.probes import UnsupportedVersionError


def rewrite(monkeypatch, owner, name, old, new):
    """Replaces `old` by `new` in the source of a method, which must hold it."""
    function = inspect.unwrap(inspect.getattr_static(owner, name))
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    source = source.replace(old, new).replace("super()", "super(_owner, self)")
    scope = function.__globals__ | {"_owner": owner}
    exec(f"from __future__ import annotations\n{source}", scope, defined := {})
    monkeypatch.setattr(owner, name, defined[name])


@contextlib.contextmanager
def refused_with_version(library, words):
    version = re.escape(f"{library} {importlib.import_module(library).__version__} has changed")
    with pytest.raises(UnsupportedVersionError, match=f"{version} .*{words}"):
        yield
