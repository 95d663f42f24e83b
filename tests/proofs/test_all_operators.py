"""All of torch's OpInfo and ModuleInfo samples, both vectorised and in our own loop."""

import contextlib
import copy
import re
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.proofs import samples
from tests.proofs.trials import (
    InvalidTrialError,
    Trial,
    assert_close,
    assert_isolated,
    by_our_routes,
    by_plain_loop,
    rounding_of,
    weighted_sum,
)

PARTS = 16  # The databases are slow to import, so collecting the tests must not need them.
# These have no one right result: it is random, or uninitialised.
UNREPEATABLE = re.compile(r"empty|resize|jiterator|lowrank")


def is_repeatable(call):
    state = torch.get_rng_state()
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        call.on([x.clone() for x in call.tensors()])()
    seeds_itself = "wrapper_set_seed" in getattr(getattr(call.func, "__code__", 0), "co_names", ())
    return not seeds_itself and torch.equal(state, torch.get_rng_state())


def forms_of(info):
    """The function, and where they exist its in-place method and its operator."""
    operator = getattr(torch.ops.aten, info.aten_name or "", None)
    return [info.op, *filter(None, (info.inplace_variant, operator))]


def trials_of(info, rng, count):
    by_dtype = [samples.calls_of(info, x) for x in (torch.float64, torch.float32)]
    if not any(by_dtype):
        by_dtype = [samples.calls_of(info, x) for x in (torch.int64, torch.complex128)]
    if UNREPEATABLE.search(info.name) or not (by_dtype := list(filter(None, by_dtype))):
        return
    for i in range(count):
        call = rng.choice(rng.choice(by_dtype))
        call = call._replace(func=rng.choice(forms_of(info))) if i else call
        if is_repeatable(call):
            # An operator may trust its arguments to fit each other, and crash if they do not.
            options = {"varies_operands": False, "shuffles_integers": False}
            if "grid_sample" in info.name:  # torch's own backward pass crashes on a NaN coordinate.
                options["poison"] = 0.5
            yield Trial.drawn(rng, call, **options, in_a_loop=rng.random() < 0.15)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("part", range(PARTS))
def test_any_operator_equals_the_loop(part, rng, exhaustive):
    infos, valid = samples.databases()[0][part::PARTS], 0
    for info in infos:
        for trial in trials_of(info, rng, 20 if exhaustive else 2):
            with contextlib.suppress(InvalidTrialError):
                trial.run()
                valid += 1
    assert valid >= len(infos) / 2


class Wrapped(torch.nn.Module):
    """A ModuleInfo's module. Each floating-point input has a gain, so that it gets a gradient."""

    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call
        gains = [
            torch.ones(x.shape, dtype=x.dtype) for x in call.tensors() if x.is_floating_point()
        ]
        self.gains = torch.nn.ParameterList([torch.ones((), dtype=torch.float64), *gains])

    def forward(self, batch, learns_inputs):
        always, *gains = self.gains
        inputs = [batch[str(i)][0] for i in range(len(batch) - 1)]
        inputs[:learns_inputs] = [
            x * gains.pop(0) if x.is_floating_point() else x for x in inputs[:learns_inputs]
        ]
        results = pytree.tree_leaves(self.call.on(inputs)._replace(func=self.module)())
        sums = [weighted_sum(x) for x in results if isinstance(x, torch.Tensor)]
        return sum(sums, always) * batch["scale"][0], None


def check_module(info, sample, dtype, rng):
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    call = samples.Call(None, sample.forward_input.args, sample.forward_input.kwargs)
    # In training mode, dropout is random and running statistics are refused.
    model = Wrapped(module.to(dtype).eval(), call)
    for p in module.parameters():
        p.requires_grad = rng.random() < 0.8
    count, learns_inputs = rng.choice([2, 3, 4]), rng.choice([1, 9])
    batch = {"scale": torch.linspace(1, 2, count, dtype=torch.float64)}
    for i, x in enumerate(call.tensors()):
        rows = [x * (1 - 0.1 * j) if x.is_floating_point() else x for j in range(count)]
        batch[str(i)] = torch.stack(rows)
    is_lowered = dtype == torch.float32 and rng.random() < 0.5

    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16, is_lowered):
            return model(batch, learns_inputs)

    state = torch.get_rng_state()
    try:
        expected = by_plain_loop(loss_fn, copy.deepcopy(model), batch)
    except (RuntimeError, ValueError, AssertionError, TypeError) as error:
        raise InvalidTrialError from error
    if not torch.equal(state, torch.get_rng_state()) or getattr(module, "max_norm", None):
        raise InvalidTrialError
    options = {"microbatch_size": rng.choice([None, None, 1]), "in_a_loop": rng.random() < 0.15}
    found = by_our_routes(loss_fn, model, batch, **options)
    # A module rounds several times.
    share = 4 * rounding_of(torch.bfloat16 if is_lowered else dtype)
    for name, x in expected.grads.items():
        assert_close(
            found.grads[name], x, share, f"{module}, {call.on(call.tensors())[1:]}, {name}"
        )
    batch["scale"][1] = torch.nan
    for x in batch.values():
        x[1] = x[1] / 2 if x.is_floating_point() else x[1]
    assert_isolated(found, by_our_routes(loss_fn, model, batch, **options), 1, share)


@pytest.mark.filterwarnings("ignore", "error:There is a performance drop")
@pytest.mark.sampled(2)
@pytest.mark.parametrize("part", range(PARTS))
def test_any_module_equals_the_loop(part, rng, exhaustive):
    infos, valid = [x for x in samples.databases()[1][part::PARTS] if not x.is_lazy], 0
    for info in infos:
        for dtype in (torch.float64, torch.float32):
            options = {"device": "cpu", "dtype": dtype, "requires_grad": False, "training": False}
            inputs = [x for x in info.module_inputs_func(info, **options) if x.forward_input]
            for sample in rng.sample(inputs, min(len(inputs), 20 if exhaustive else 1)):
                with contextlib.suppress(InvalidTrialError):
                    check_module(info, sample, dtype, rng)
                    valid += 1
    assert valid >= len(infos) / 2
