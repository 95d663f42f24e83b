"""The gradients follow a change to any Python value that the loss reads, however it reads it."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import importlib
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compiled.support import (
    assert_follows,
    assert_right,
    compiled,
    fresh_batch,
    mlp,
)
from tests.per_sample.support import Function, loss

SCALE = 1.5


def scaled_by(read):
    return lambda model, batch: (model(batch["x"]) * read()).sin().sum()


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [(nn.Tanh, "forward", lambda _, x: x.cos()), (F, "gelu", torch.cos), (torch, "sin", torch.tan)],
)
def test_a_patched_library(owner, name, replacement, monkeypatch, python_runs):
    def loss_fn(model, batch):
        return torch.sin(F.gelu(model(batch["x"]))).sum()

    change = functools.partial(monkeypatch.setattr, owner, name, replacement)
    assert_follows(loss_fn, mlp(), change, python_runs)


class Settings:
    scale = 1.5

    @property
    def doubled(self):
        return 2 * self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.5


def attribute_of(make, read=lambda x: x.scale):
    def case(monkeypatch):
        holder = make()
        return lambda: read(holder), lambda: setattr(holder, "scale", 2.5)

    return case


def item_of(make, key):
    def case(monkeypatch):
        holder = make()
        return lambda: holder[key], lambda: operator.setitem(holder, key, 2.5)

    return case


def closure(monkeypatch):
    scale = 1.5

    def change():
        nonlocal scale
        scale = 2.5

    return lambda: scale, change


def own_global(monkeypatch):
    return lambda: SCALE, lambda: monkeypatch.setitem(globals(), "SCALE", 2.5)


def through_globals(monkeypatch):
    return lambda: globals()["SCALE"], own_global(monkeypatch)[1]


def imported_scale():
    import some_settings

    return some_settings.scale


def module_read_by(read):
    def case(monkeypatch):
        monkeypatch.setitem(
            sys.modules, "some_settings", module := types.ModuleType("some_settings")
        )
        module.scale = 1.5
        return read, lambda: setattr(module, "scale", 2.5)

    return case


def attribute_of_a_tensors_class(monkeypatch):
    held = torch.ones(()).as_subclass(kind := type("Scaled", (torch.Tensor,), {"scale": 1.5}))
    return lambda: held.scale, lambda: setattr(kind, "scale", 2.5)


def cleared_cache(monkeypatch):
    scale = [1.5]
    (get := functools.cache(lambda: (scale[0],)))()

    def change():
        scale[0] = 2.5
        get.cache_clear()
        get()

    return lambda: get()[0], change


def class_attribute(monkeypatch):
    return lambda: Settings().doubled, lambda: monkeypatch.setattr(Settings, "scale", 2.5)


def default(monkeypatch):
    def read(scale=1.5):
        return scale

    return read, lambda: setattr(read, "__defaults__", (2.5,))


def function_attribute(monkeypatch):
    def read():
        return getattr(read, "scale", 1.5)

    return read, lambda: setattr(read, "scale", 2.5)


def environment(monkeypatch):
    return lambda: float(os.getenv("A_SCALE", "1.5")), lambda: monkeypatch.setenv("A_SCALE", "2.5")


def context_variable(monkeypatch):
    variable = contextvars.ContextVar("scale", default=1.5)
    return variable.get, lambda: variable.set(2.5)


def through(refer):
    def case(monkeypatch):
        get = refer(holder := Settings())
        return lambda: get().scale, lambda: setattr(holder, "scale", 2.5)

    return case


def cached(holder):
    (get := functools.cache(lambda: holder))()
    return get


def singleton(monkeypatch):
    (get := functools.lru_cache(4)(Settings))()
    return lambda: get().scale, lambda: setattr(get(), "scale", 2.5)


def longer_list(monkeypatch):
    items = [0.5] * 40
    return lambda: len(items) / 10, lambda: items.append(0.5)


def sign_of_zero(monkeypatch):
    zero = [0.0]
    return lambda: 2 + np.copysign(1, zero[0]), lambda: operator.setitem(zero, 0, -0.0)


def tensor_read_by_python(monkeypatch):
    scale = torch.tensor(1.5)
    return scale.item, lambda: scale.fill_(2.5)


def tensor_read_as_a_list(monkeypatch):
    scale = torch.tensor([1.5, 1.0])
    return lambda: sum(scale.tolist()), lambda: scale.fill_(2.5)


def tensors_that_part(monkeypatch):
    first = torch.tensor(1.5)
    second = first.detach()
    return lambda: first + 2 * second, lambda: setattr(second, "data", torch.tensor(2.5))


def view_that_parts(monkeypatch):
    held = {"whole": torch.tensor([1.5, 1.0])}
    held["first"] = held["whole"][0]
    return lambda: held["whole"][0] + held["first"], lambda: held.update(first=torch.tensor(2.5))


class Renaming:
    """As transformers' configs do."""

    def __init__(self):
        self.scale = 1.5

    def __getattribute__(self, name):
        return super().__getattribute__("elacs"[::-1] if name == "alias" else name)


def decorated_special_method(monkeypatch):
    scale = [1.5]

    def wrapper(self):
        return scale[0]

    holder = type("Holder", (), {"__neg__": wrapper})()
    return lambda: -holder, lambda: operator.setitem(scale, 0, 2.5)


def objects_that_join(monkeypatch):
    pair = [Settings(), Settings()]
    return lambda: 1 + (pair[0] is pair[1]), lambda: operator.setitem(pair, 0, pair[1])


def namespace():
    return types.SimpleNamespace(scale=1.5)


READS = {
    "instance attribute": attribute_of(lambda: argparse.Namespace(scale=1.5)),
    "new attribute": attribute_of(Settings),
    "property": attribute_of(Settings, lambda x: x.doubled),
    "computed name": attribute_of(Settings, lambda x: getattr(x, "elacs"[::-1])),
    "attrgetter": attribute_of(Settings, lambda x: operator.attrgetter("elacs"[::-1])(x)),
    "vars": attribute_of(Settings, lambda x: 1 + sum(vars(x).values())),
    "renamed": attribute_of(Renaming, lambda x: x.alias),
    "copied": attribute_of(lambda: argparse.Namespace(scale=1.5), lambda x: copy.copy(x).scale),
    "slot": attribute_of(Slotted),
    "namespace": attribute_of(namespace),
    "thread-local": attribute_of(threading.local, lambda x: getattr(x, "scale", 1.5)),
    "another module": attribute_of(nn.Module, lambda x: getattr(x, "scale", 1.5)),
    "new in a class": attribute_of(lambda: type("Derived", (Settings,), {})),
    "new in a module": attribute_of(
        lambda: types.ModuleType("some_settings"), lambda x: getattr(x, "scale", 1.5)
    ),
    "import": module_read_by(imported_scale),
    "import_module": module_read_by(lambda: importlib.import_module("some_settings").scale),
    "sys.modules": module_read_by(lambda: sys.modules["some_settings"].scale),
    "of a tensor": attribute_of(lambda: torch.ones(()), lambda x: getattr(x, "scale", 1.5)),
    "dict": item_of(lambda: {"scale": 1.5}, "scale"),
    "user dict": item_of(lambda: collections.UserDict({3: 1.5}), 3),
    "long list": item_of(lambda: [1.5] * 100, 70),
    "deque": item_of(lambda: collections.deque([1.5]), 0),
    "array": item_of(lambda: np.full(3, 1.5), 1),
    "weak reference": through(weakref.ref),
    "weak proxy": through(lambda x: functools.partial(lambda y: y, weakref.proxy(x))),
    "cached function": through(cached),
    **{
        x.__name__: x
        for x in (
            *(closure, own_global, through_globals, class_attribute, default, function_attribute),
            *(environment, context_variable, singleton, longer_list, sign_of_zero),
            *(
                view_that_parts,
                decorated_special_method,
                attribute_of_a_tensors_class,
                cleared_cache,
            ),
            *(tensor_read_by_python, tensor_read_as_a_list, tensors_that_part, objects_that_join),
        )
    },
}


@pytest.mark.parametrize("name", READS)
def test_a_changed_value(name, monkeypatch, python_runs):
    read, change = READS[name](monkeypatch)
    assert_follows(scaled_by(read), mlp(), change, python_runs)


def test_a_module_that_the_loss_is_the_first_to_import(tmp_path, monkeypatch, request, python_runs):
    (tmp_path / "some_settings.py").write_text("scale = 1.5")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("some_settings"))

    def change():
        sys.modules["some_settings"].scale = 2.5

    assert_follows(scaled_by(imported_scale), mlp(), change, python_runs)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_tensor_that_the_loss_holds_needs_no_trace(in_place, python_runs):
    held = {"scale": torch.tensor(1.5)}

    def change():
        return held["scale"].add_(1) if in_place else held.update(scale=torch.tensor(2.5))

    assert_follows(scaled_by(lambda: held["scale"]), mlp(), change, python_runs, traces=0)


def test_a_buffer_and_a_second_model_need_no_trace(python_runs):
    model, teacher = Function(lambda m, x: m.net(x) * m.gain, net=mlp()), mlp()
    model.register_buffer("gain", torch.ones(3))

    def loss_fn(model, batch):
        with torch.no_grad():
            target = teacher(batch["x"])
        return F.mse_loss(model(batch["x"]), target)

    def change():
        model.gain = torch.rand(3)
        teacher[0].weight.data.normal_()

    assert_follows(loss_fn, model, change, python_runs, traces=0)


def test_what_the_loss_does_not_read_may_change(python_runs):
    class Trainer:
        def __init__(self):
            self.model, self.scale, self.step, self.loss = mlp(), 1.5, 0, 0.0
            self.batches = iter(fresh_batch, None)

        @compiled
        def loss_fn(self, model, batch):
            result = types.SimpleNamespace(loss=loss(model, batch), step=None)
            return result.loss * self.scale

    trainer = Trainer()
    for trainer.step in range(3):
        trainer.loss = trainer.model.steps = 0.5 * trainer.step
        assert_right(trainer.loss_fn, trainer.model, next(trainer.batches))
    assert len(python_runs) == 1


def test_a_closure_that_is_made_anew_needs_a_trace_only_for_a_new_value(python_runs):
    model = mlp()
    for scale in (1.5, 1.5, 2.5, 1.5, 2.5):
        assert_right(compiled(scaled_by(functools.partial(float, scale))), model)
    assert len(python_runs) == 2


def test_a_garbage_collection_is_not_a_side_effect_of_the_loss(python_runs):
    settings = argparse.Namespace(scale=1.5, collections=0)

    def callback(*_):
        settings.collections += 1

    def scale_after_making_garbage():
        for _ in range(2 * gc.get_threshold()[0]):  # The threshold is higher within a step.
            cycle = [None]
            cycle[0] = cycle
        return settings.scale

    gc.callbacks.append(callback)
    try:
        loss_fn, model = compiled(scaled_by(scale_after_making_garbage)), mlp()
        for _ in range(2):
            assert_right(loss_fn, model)
    finally:
        gc.callbacks.remove(callback)
    assert len(python_runs) == 1
    assert settings.collections > 0
    assert gc.isenabled()
