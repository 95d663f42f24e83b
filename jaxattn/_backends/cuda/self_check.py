"""Runs a kernel variant against plain attention before its first use on a kind of GPU.

Everything here is NumPy and the CUDA driver, so it starts no JAX client, and disturbs no trace,
graph capture or random generator.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxattn._backends import direct, dropout
from jaxattn._backends.cuda import cache, families, random_terms
from jaxattn._backends.cuda.plan import Specialisation
from jaxattn._backends.cuda.programs import Device, DirectProgram, program_for
from jaxattn._backends.cuda.split_k import Splits
from jaxattn._backends.native import UnavailableError
from jaxattn._core.operands import NO_LIMIT, ROW_OPERANDS, Options, Sizes, Variant
from jaxattn._testing import reference
from jaxattn._testing.reference import Array

_VERSION = 3  # Raise this when the check changes, so that cached verdicts are not used.

# A wrong kernel is off by about the size of its results. A GPU's truncating sums and approximate
# exponentials cost only a few roundings, so the tests' tolerance is widened to leave them room.
_TOLERANCES_ALLOWED = 4
_MIN_RELATIVE_TOLERANCE = 2.0**-14

_DROPOUT_RATE, _SOFTCAP, _LEFT_WINDOW, _QUERY_OFFSET = 0.25, 4.0, 140, 50


class _Case(NamedTuple):
    """The sizes and options of one problem that the check runs."""

    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    multiprocessors: int
    # Whether it has a causal window, an offset, lengths and sinks. If not, any mask is by key only.
    banded: bool
    splits: Splits | None = None  # Overrides split-K's own choice.

    def sizes(self, variant: Variant) -> Sizes:
        return Sizes((self.batch,), *self[1:5], variant.head_dim, variant.value_dim)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (1 if self.banded else self.batch, self.heads, self.queries, self.keys)


# All have several tiles, with a partial last one. The first leaves a GPU underfilled, so that the
# backward pass is split over keys and heads. In the second, each block loops over all of them.
# The first loads a bias and a mask as vectors, and the second element by element. The third takes
# its backward pass in rounds, as a long sequence does.
_CASES = (
    _Case(2, 150, 208, 4, 2, multiprocessors=108, banded=True),
    _Case(2, 131, 267, 2, 1, multiprocessors=1, banded=False),
    _Case(2, 140, 144, 1, 1, multiprocessors=1, banded=False, splits=Splits(1, 1, rounds=2)),
)


def require_passing(variant: Variant, device: Device) -> None:
    """Raises UnavailableError unless both passes compile, load and agree with plain attention."""
    if fault := find_fault(variant, device, families.family_for(variant)):
        raise UnavailableError(fault)


@functools.cache
def find_fault(variant: Variant, device: Device, family: str) -> str | None:
    """Says how this variant's kernels fail the check, or returns None if they pass."""
    kernels = f"its {family} sm{device.spec.arch} kernels for {variant}"
    stage = "compile"
    try:
        programs = [_programs(variant, device, case) for case in _CASES]
        stage = "load"
        for pair in programs:
            for program in pair:
                device.load(program.native)
        stage = "run"
        # An exception may be transient, so only the comparison's verdict is cached on disk.
        digests = [program.native.kernels.contents.digest for program in programs[0]]
        name = f"{cache.digest(_VERSION, device.spec, digests)}.verdict"
        mismatch = cache.load_or_build(name, lambda: _first_mismatch(variant, device).encode())
    except (RuntimeError, ValueError, OSError) as error:
        return f"{kernels} failed to {stage} ({error})"
    return f"{kernels} disagree with plain attention ({mismatch.decode()})" if mismatch else None


def _programs(variant: Variant, device: Device, case: _Case) -> list[DirectProgram]:
    sizes, spec = case.sizes(variant), device.spec._replace(multiprocessors=case.multiprocessors)
    bias_grad = case.bias_shape if variant.bias_dtype else None
    kernels = (Specialisation.of_variant(variant, backward) for backward in (False, True))
    wanted = bias_grad, _term_grads(variant)
    return [program_for(device, kernel, spec, sizes, *wanted, case.splits) for kernel in kernels]


def _term_grads(variant: Variant) -> tuple[str, ...]:
    functions = variant.functions
    return tuple(functions.names[slot] for slot in functions.differentiable) if functions else ()


def _first_mismatch(variant: Variant, device: Device) -> str:
    for case in _CASES:
        for name, error in errors_of(variant, device, case).items():
            if error > 1:
                what = name if name in ("out", "log_sum_exp") else f"the {name} gradient"
                return f"{what} is off by {error:.3g} times the tolerance"
    return ""


@np.errstate(all="ignore")
def errors_of(variant: Variant, device: Device, case: _Case) -> dict[str, float]:
    """Returns each result's largest error, as a share of what the check allows."""
    options, operands, arguments = _problem(variant, case)
    tf32 = variant.dtype == "float32" and not variant.split_float32
    expected = reference.expect(arguments, reference.Arithmetic(np.dtype(variant.dtype), tf32))
    allowed = {
        name: max(
            _TOLERANCES_ALLOWED * expected.tolerances[name],
            _MIN_RELATIVE_TOLERANCE * np.abs(x[np.isfinite(x)]).max(),
        )
        for name, x in expected.values.items()
    }

    sizes, (forward, backward) = case.sizes(variant), _programs(variant, device, case)
    saved = {
        "out": _nans(sizes.shape("out"), variant.dtype),
        "stats": _nans(sizes.shape("stats")),
    }
    _run(device, forward, options, operands, saved)
    weights, out = arguments["loss_weights"].astype(np.float32), saved["out"].astype(np.float32)
    out_grad = (weights * np.cos(out)).astype(variant.dtype)
    grads = {
        f"{name}_grad": _nans(sizes.shape(name), variant.dtype)
        for name in ("query", "key", "value")
    }
    if "bias" in operands:
        grads["bias_grad"] = _nans(case.bias_shape)
    if "sinks" in operands:
        grads["sink_grad"] = _nans(sizes.shape("sink_grad"))
    grads |= {f"{name}_grad": _nans(sizes.shape(name)) for name in _term_grads(variant)}
    _run(device, backward, options, operands | saved | {"out_grad": out_grad}, grads)

    log_sum_exp = (saved["stats"][..., 0] + np.log(saved["stats"][..., 1])).mT
    actual = {"out": out, "log_sum_exp": log_sum_exp}
    actual |= {name.removesuffix("_grad"): x for name, x in grads.items()}
    if "sink" in actual:
        actual["sinks"] = actual.pop("sink").sum(axis=(0, 2))
    return reference.Expected(expected.values, allowed).errors(actual)


def _problem(variant: Variant, case: _Case) -> tuple[Options, dict[str, Array], dict[str, Any]]:
    """Returns the kernels' options and operands, and the matching arguments of the reference."""
    random, sizes = np.random.default_rng(0), case.sizes(variant)

    def normal(shape: tuple[int, ...], dtype: str = variant.dtype) -> Array:
        return random.standard_normal(shape).astype(dtype)

    operands = {name: normal(sizes.shape(name)) for name in ("query", "key", "value")}
    if variant.bias_dtype:
        operands["bias"] = normal(case.bias_shape, variant.bias_dtype)
    if variant.mask:
        shape = sizes.shape("mask") if case.banded else (case.batch, 1, 1, case.keys)
        operands["mask"] = random.random(shape) < 0.7
        operands["mask"][0, ..., :128], operands["mask"][1, ..., :128] = True, False  # Whole tiles.
    arguments: dict[str, Any] = {**operands, "loss_weights": normal(sizes.shape("out"))}
    if variant.functions:
        _add_terms(random_terms.draw(variant.functions, sizes), operands, arguments)

    def add_integers(operand: str, argument: str, low: int, high: int) -> None:
        x = random.integers(low, high, sizes.shape(operand), np.int32)
        operands[operand] = arguments[argument] = x

    if variant.segments:
        add_integers("query_segments", "query_segment_ids", 0, 3)
        add_integers("key_segments", "key_segment_ids", 0, 3)
        for name in ("query_segments", "key_segments"):
            operands[name][0].sort()  # Packed sequences, in which tiles are skipped.
    if case.banded:
        add_integers("query_lengths", "query_seq_lengths", case.queries - 40, case.queries)
        add_integers("key_lengths", "key_value_seq_lengths", case.keys - 40, case.keys)
        add_integers("query_offset", "query_offset", 0, _QUERY_OFFSET)
        arguments |= {"local_window_size": (_LEFT_WINDOW, 0), "sinks": normal((case.heads,), "f4")}
        operands["sinks"] = arguments["sinks"][None]
    if variant.dropout:
        seeds = operands["seeds"] = random.integers(0, 2**31, sizes.shape("seeds"), np.int32)
        keys = np.arange(case.keys)
        rows = [dropout.is_kept(seeds, i, keys, _DROPOUT_RATE) for i in np.c_[: case.queries]]
        arguments |= {"kept": np.stack(rows, axis=-2), "dropout_rate": _DROPOUT_RATE}
    options = Options(
        scale=variant.head_dim**-0.5,
        window=arguments.get("local_window_size", (NO_LIMIT, NO_LIMIT)),
        dropout_rate=arguments.get("dropout_rate", 0.0),
        softcap=_SOFTCAP if variant.softcap else 0.0,
    )
    return options, operands, arguments | {"softcap": options.softcap}


def _add_terms(
    terms: random_terms.RandomTerms, operands: dict[str, Array], arguments: dict[str, Any]
) -> None:
    operands |= terms.operands
    if terms.needs_positive_scores:
        for name in ("query", "key"):
            operands[name] = arguments[name] = np.abs(operands[name])
    if terms.functions.score:
        arguments["score_function"] = terms.score_function
    if terms.functions.mask:
        arguments["mask"] = terms.visible() & arguments.get("mask", True)


def _nans(shape: tuple[int, ...], dtype: str = "float32") -> Array:
    """Returns an array of NaN, so that any element which the kernels fail to write shows."""
    return np.full(shape, np.nan, dtype)


def _run(
    device: Device,
    program: DirectProgram,
    options: Options,
    inputs: dict[str, Array],
    results: dict[str, Array],
) -> None:
    arrays = {
        name: x.swapaxes(-3, -2) if name in ROW_OPERANDS else x
        for name, x in (inputs | results).items()
    }
    arrays |= {name: _nans((size,)) for name, size in program.scratch.items()}
    described = [direct.DLTensor.of(x) for x in arrays.values()]
    tensors = (direct.DLTensor * len(described))(*described)
    call = direct.pack_options(options), " ".join(arrays).encode(), len(inputs), tensors
    device.run_from_host(call, program.native)
