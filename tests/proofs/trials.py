"""Runs one call within a per-sample loss, and compares the result with a plain loop.

A trial draws at random where each operand comes from, its dtype and its layout, the size of the
microbatch, and whether autocast is on.
"""

import contextlib
import copy
import dataclasses
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from tests.per_sample.support import assert_clipped_like, norms_of
from torch_bridge import clipped_grad_sum
from torch_bridge._per_sample.batch.auxiliary import join_aux
from torch_bridge._per_sample.batch.examples import Examples
from torch_bridge._per_sample.driver import BatchDriver
from torch_bridge._per_sample.objective import Objective

# The first three get a gradient. "data" differs by example, and the last two do not.
ROLES = ("activation", "parameter", "from a parameter", "data", "constant", "frozen")
INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class InvalidTrialError(Exception):
    """Plain torch refuses the call."""


class Outcome(NamedTuple):
    """The gradients and aux of one run. `passes` counts its microbatches."""

    grads: dict
    aux: Any
    slow_calls: tuple = ()
    why_loop: str | None = None
    passes: int = 0

    @property
    def ran_under_vmap(self):
        return not self.slow_calls and not self.why_loop


def by_plain_loop(loss_fn, model, batch):
    """The oracle. It uses nothing of ours."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows, auxes = [], []
    for i in range(len(next(iter(batch.values())))):
        loss, aux = loss_fn(model, {name: x[i : i + 1].clone() for name, x in batch.items()})
        rows.append(torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True))
        auxes.append(aux)
    columns = zip(parameters, zip(*rows, strict=True), strict=True)
    return Outcome({name: torch.stack([x.to_dense() for x in xs]) for name, xs in columns}, auxes)


def by_our_routes(loss_fn, model, batch, microbatch_size=None, in_a_loop=False):
    """What `per_sample_grads` does, with the aux and the route that it took."""
    objective, examples = Objective(loss_fn, model, has_aux=True), Examples(batch)
    grads = {n: p.new_empty(examples.count, *p.shape) for n, p in objective.parameters.items()}
    auxes = []

    def store(rows, losses, found, aux):
        auxes.append((rows, aux))
        for name, x in found.items():
            grads[name][rows] = x.formed().to(grads[name].dtype)

    driver = BatchDriver(objective, examples, microbatch_size, in_pieces=False)
    driver.reason_for_loop = "the trial asks for it" if in_a_loop else None
    driver.visit(store)
    slow_calls = tuple(objective.slow_calls)
    return Outcome(grads, join_aux(auxes), slow_calls, driver.reason_for_loop, len(auxes))


def assert_close(found, expected, share, what):
    """The tolerance is `share` of the largest value, or of 1. Non-finite values must match."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    found, expected = found.to_dense(), expected.to_dense()
    finite = expected.nan_to_num(0, 0, 0) if not expected.is_complex() else expected.abs()
    size = finite.double().abs().nan_to_num(0, 0, 0).max().item() if finite.numel() else 0
    tolerance = share * max(size, 1) if is_inexact(expected) else 0
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance, equal_nan=True, msg=lambda x: f"{what}: {x}"
    )


def assert_isolated(before, after, changed, share):
    """The other examples' gradients are bitwise equal, or close if the route has changed."""
    same_route = before[2:] == after[2:] and before.passes == 1
    for name, x in before.grads.items():
        others = [i for i in range(len(x)) if i != changed]
        what = f"with another example changed, the gradient of {name}"
        assert_close(after.grads[name][others], x[others], 0 if same_route else share, what)


def check_model(model, batch, rng, is_smooth=True):
    """Compares a model that returns its loss and aux with the loop, and returns our outcome.

    It draws the precision and the size of the microbatch. Under autocast, the tolerance is twice
    the loop's own error. That needs a smooth model: rounding to 16 bits can move a
    value across a kink, in the loop or in ours, and so change the gradient by any amount.
    """
    dtype, autocast = rng.choice(
        [(torch.float64, False)] * 2 + [(torch.float32, x) for x in (False, is_smooth)]
    )
    size = rng.choice([None, None, None, 1])

    def cast(dtype):
        return {
            name: x.to(dtype, copy=True) if is_inexact(x) else x.clone()
            for name, x in batch.items()
        }

    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            return model(batch)

    try:
        exact = by_plain_loop(loss_fn, model.double(), cast(torch.float64))
        expected = by_plain_loop(loss_fn, model.to(dtype), batch := cast(dtype))
    except RuntimeError as error:
        raise InvalidTrialError(repr(error)) from error
    try:
        found = by_our_routes(loss_fn, model, batch, size)
        assert not found.aux or all(x == [y[k] for y in expected.aux] for k, x in found.aux.items())
        share = 4 * rounding_of(torch.bfloat16 if autocast else dtype)
        for name, x in exact.grads.items():
            own_error = (expected.grads[name] - x).abs().max() / x.abs().max().clamp(min=1)
            assert_close(found.grads[name].double(), x, share + 2 * own_error.item(), name)
        grads = {name: x.double() for name, x in found.grads.items()}
        options = {"max_grad_norm": norms_of(grads).median().item() or 1, "microbatch_size": size}
        with warnings.catch_warnings(action="ignore"):
            clipped, _ = clipped_grad_sum(loss_fn, model, batch, has_aux=True, **options)
        assert_clipped_like(clipped, grads, options["max_grad_norm"], 1e-4 if autocast else share)
        for x in batch.values():
            x[1] = torch.nan if is_inexact(x) else x[1] // 2 + 1
        after = by_our_routes(loss_fn, model, batch, size)
        assert_isolated(found, after, 1, share)
    except Exception as error:
        error.add_note(f"{model}, {dtype}, autocast={autocast}, microbatch_size={size}")
        raise
    return found


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def rounding_of(*dtypes):
    """Returns the relative tolerance for the narrowest of these dtypes."""
    shares = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2e-5}
    return max(shares.get(dtype.to_real(), 1e-10) for dtype in dtypes)


@dataclasses.dataclass
class Trial:
    """One call within a per-sample loss. `roles` says where each operand comes from."""

    call: Any
    roles: list
    examples: int = 3
    microbatch_size: int | None = None
    autocast: torch.dtype | None = None
    is_strided: bool = False  # Whether each example's operands have their axes reversed in memory.
    then_writes: str | None = None  # Into the call's "result" or its "operand", to show aliasing.
    shuffles_integers: bool = True  # Off for a function that does not validate its integers.
    in_a_loop: bool = False
    poison: float = torch.nan  # What replaces one example, to show that the others do not read it.

    @classmethod
    def drawn(cls, rng, call, roles=None, varies_operands=True, **settings):
        """With `varies_operands`, one may get another dtype or lose its axes."""
        tensors = call.tensors()
        if varies_operands and tensors and rng.random() < 0.3:
            place = rng.randrange(len(tensors))
            tensors[place] = _varied(rng, tensors[place])
        sizes = [size for x in tensors for size in x.shape if 1 < size < 6]
        examples = rng.choice([3, rng.choice(sizes or [2])])
        autocast = None
        if any(x.dtype == torch.float32 for x in tensors) and rng.random() < 0.7:
            autocast = rng.choice([torch.bfloat16, torch.float16])
            lower = [x.dtype == torch.float32 and rng.random() < 0.5 for x in tensors]
            tensors = [x.to(autocast) if y else x for x, y in zip(tensors, lower, strict=True)]
        return cls(
            call.on(tensors),
            roles or [rng.choices(ROLES, (5, 2, 1, 2, 2, 1))[0] for _ in tensors],
            examples,
            rng.choice([None, None, None, 1]),
            autocast,
            rng.random() < 0.3,
            rng.choice([None, None, None, "result", "operand"]),
            **settings,
        )

    def run(self):
        """Asserts that our results equal the loop's, and returns our outcome."""
        model, batch = self._model(), self._batch()
        self._returns_values = True
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "There is a performance drop")  # vmap's own loop.
            try:
                expected = by_plain_loop(self._loss_without_writes, model, batch)
            except Exception as error:
                raise InvalidTrialError(repr(error)) from error
            self._returns_values = len({x["facts"] for x in expected.aux}) == 1
            try:
                return self._check(model, batch, expected)
            except Exception as error:
                error.add_note(repr(self))
                raise

    def _check(self, model, batch, expected):
        options = self.microbatch_size, self.in_a_loop
        found = by_our_routes(self._loss, model, batch, *options)
        assert "performance drop" not in (found.why_loop or "")
        if found.aux["facts"][0] != expected.aux[0]["facts"] and self._may_lose_autocast():
            expected = by_plain_loop(self._without_autocast()._loss, model, batch)
        assert found.aux["facts"] == [x["facts"] for x in expected.aux]
        dtypes = [x.dtype for x in (*self.call.tensors(), *expected.aux[0]["values"])]
        share = rounding_of(torch.float64, self.autocast or torch.float64, *dtypes)
        for i, x in enumerate(found.aux["values"]):
            values = torch.stack([aux["values"][i] for aux in expected.aux])
            assert_close(x, values, share, f"result {i}")
            # A float32 result under autocast must have float32's precision.
            if self.autocast and x.dtype == torch.float32:
                try:
                    assert_close(x, values, rounding_of(x.dtype), f"result {i}")
                except AssertionError:
                    if not self._is_exact(model, batch, i, x):
                        raise
        for name, x in expected.grads.items():
            try:
                assert_close(found.grads[name], x, share, f"the gradient of {name}")
            except AssertionError:  # Where terms cancel, the loop may be the one that is off.
                exact = self._grads_in_float64(model, batch)[name].to(x.dtype)
                assert_close(found.grads[name], exact, share, f"the exact gradient of {name}")

        self._returns_values = False
        for x in batch.values():
            x[1] = self.poison if is_inexact(x) else x[0]
        try:
            after = by_our_routes(self._loss, model, batch, *options)
        except RuntimeError:
            with contextlib.suppress(RuntimeError):
                by_plain_loop(self._loss, model, batch)
                raise AssertionError("only we refuse a NaN") from None
        except (ValueError, OverflowError):  # Python cannot make an int of it.
            pass
        else:
            assert_isolated(found, after, 1, share)
        return found

    def _without_autocast(self):
        plain = copy.copy(self)
        plain.autocast = None
        return plain

    def _grads_in_float64(self, model, batch):
        def widened(x):
            return x.double() if x.is_floating_point() else x

        plain = self._without_autocast()
        plain.call = self.call.on(list(map(widened, self.call.tensors())))
        batch = {name: widened(x) for name, x in batch.items()}
        return by_plain_loop(plain._loss, copy.deepcopy(model).double(), batch).grads

    def _may_lose_autocast(self):
        """Whether the write guard sees a call that autocast changes only within its kernel."""
        is_guarded = self.in_a_loop or not {"parameter", "frozen"}.isdisjoint(self.roles)
        return self.autocast and is_guarded and self.call.func is torch.linalg.pinv

    def _is_exact(self, model, batch, i, found):
        """Under a dispatch mode, as our write guard is, torch runs a custom op without autocast."""
        plain = self._without_autocast()
        with contextlib.suppress(AssertionError, RuntimeError, ValueError):
            values = [x["values"][i] for x in by_plain_loop(plain._loss, model, batch).aux]
            assert_close(found, torch.stack(values), rounding_of(found.dtype), "")
            return True
        return False

    def _model(self):
        model = nn.ParameterDict({"always": torch.ones((), dtype=torch.float64)})
        for i, (x, role) in enumerate(zip(self.call.tensors(), self.roles, strict=True)):
            if role == "activation" and is_inexact(x):
                model[f"p{i}"] = nn.Parameter(torch.ones_like(self._stored(x)))
            elif "parameter" in role or role == "frozen":
                model[f"p{i}"] = nn.Parameter(x.clone(), role != "frozen" and is_inexact(x))
        return model

    def _batch(self):
        batch = {"scale": torch.linspace(1, 2, self.examples, dtype=torch.float64)}
        for i, (x, role) in enumerate(zip(self.call.tensors(), self.roles, strict=True)):
            if role in ("activation", "data"):
                rows = [x, *(self._similar(x) for _ in range(self.examples - 1))]
                batch[f"x{i}"] = torch.stack(list(map(self._stored, rows)))
        return batch

    def _similar(self, x):
        """Returns other values that the call accepts too."""
        if is_inexact(x):
            return x * (1 - 0.2 * torch.rand(x.shape if self.shuffles_integers else ())).to(x.dtype)
        return x.flatten()[torch.randperm(x.numel())].view(x.shape) if self.shuffles_integers else x

    def _stored(self, x):
        return self._reversed(x).contiguous()

    def _reversed(self, x):
        return x.permute(*reversed(range(x.ndim))) if self.is_strided and x.ndim > 1 else x

    def _operand(self, i, x, model, batch):
        match self.roles[i]:
            case "activation" if is_inexact(x):
                return self._reversed(batch[f"x{i}"][0] * model[f"p{i}"])
            case "activation" | "data":
                return self._reversed(batch[f"x{i}"][0])
            case "parameter" | "frozen":
                return model[f"p{i}"]
            case "from a parameter":
                return model[f"p{i}"].clone()
        return x.clone()

    def _loss_without_writes(self, model, batch):
        before = [(p._version, p.detach().clone()) for p in model.values()]
        result = self._loss(model, batch)
        for p, (version, values) in zip(model.values(), before, strict=True):
            assert p._version == version, "a loss may not write into a parameter"
            torch.testing.assert_close(p.detach(), values, rtol=0, atol=0, equal_nan=True)
        return result

    def _loss(self, model, batch):
        operands = [self._operand(i, x, model, batch) for i, x in enumerate(self.call.tensors())]
        with torch.autocast("cpu", self.autocast or torch.bfloat16, bool(self.autocast)):
            results = pytree.tree_leaves(self.call.on(operands)())
        tensors = [x for x in results if isinstance(x, torch.Tensor)]
        for x in {"result": tensors, "operand": operands}.get(self.then_writes, [])[:1]:
            x.mul_(2) if x.dtype != torch.bool else x.copy_(~x)
        # The operands are read again, to show a write that went astray.
        values = [*tensors, *(x for x in operands if not isinstance(x, nn.Parameter))]
        facts = [(x.dtype, x.shape) if isinstance(x, torch.Tensor) else x for x in results]
        total = sum(map(weighted_sum, values), model["always"]) * batch["scale"][0]
        values = [x.detach().clone() for x in values] if self._returns_values else []
        return total, {"values": values, "facts": repr(facts)}


def weighted_sum(x):
    """Each element has a weight of its own, so a misplaced one shows."""
    x = x.real + 2 * x.imag if x.is_complex() else x
    weights = torch.arange(1.0, x.numel() + 1, dtype=torch.float64, device="cpu").sin()
    return (x.double() * weights.view(x.shape)).sum()


def _varied(rng, x):
    if x.numel() and rng.random() < 0.4:
        x = x.flatten()[0].clone()
    if x.dtype == torch.int64:
        return x.to(rng.choice(INDEX_DTYPES))
    return x.to(rng.choice([torch.float64, torch.float32])) if x.is_floating_point() else x
