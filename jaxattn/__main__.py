"""`python -m jaxattn`, with its commands `info`, `check` and `plan`."""

import argparse
import dataclasses
import importlib.metadata
import platform
import re
import sys

import jax

from jaxattn._accounting import plan
from jaxattn._backends import selection
from jaxattn._backends.cuda import cache, families, specs
from jaxattn._core.options import IMPLEMENTATIONS
from jaxattn._core.version import __version__
from jaxattn._testing import cases
from jaxattn._testing.cases import Case

_PACKAGES = ("jax", "jaxlib", "numpy", "torch", "transformers", "flax", "cuda-bindings")

_CHECKS = {
    "float32, cross-attention, grouped heads": Case(
        queries=70, keys=150, heads=4, key_heads=2, dim=64
    ),
    "float32 at default precision": Case(dim=40, options={"precision": None}),
    "bfloat16, causal, lengths": Case(
        queries=140,
        keys=140,
        heads=2,
        key_heads=1,
        dim=128,
        dtype="bfloat16",
        lengths=True,
        options={"is_causal": True},
    ),
    "float16, odd dims, window, sinks": Case(
        dim=7,
        value_dim=21,
        dtype="float16",
        sinks=True,
        options={"local_window_size": (9, 4), "query_offset": 8},
    ),
    "bfloat16, bias, mask, segments, dropout, softcap": Case(
        dtype="bfloat16",
        bias="hts",
        mask="bts",
        segments=True,
        options={"dropout_rate": 0.2, "softcap": 5.0},
    ),
    "float16, head dim 512": Case(
        batch=(), queries=70, keys=83, heads=2, key_heads=1, dim=512, dtype="float16"
    ),
    "bfloat16, a learned position table and a prefix mask": Case(
        queries=140,
        keys=270,
        heads=2,
        key_heads=1,
        dtype="bfloat16",
        functions=lambda table: {
            "score_mod": lambda score, b, h, q, k: score + table[h, q - k],
            "mask_mod": lambda b, h, q, k: (k <= q) | (k < 20 * b),
        },
        captured={"table": "hr"},
    ),
}
# The Hopper kernels support only one of the cases above. These cover their other backward tilings.
_HEAD_DIM_64 = Case(batch=(), queries=270, keys=270, heads=2, key_heads=1, dim=64, dtype="bfloat16")
_HOPPER_CHECKS = {
    "bfloat16, head dim 64": _HEAD_DIM_64,
    "float16, head dim 64, dropout, softcap": dataclasses.replace(
        _HEAD_DIM_64, dtype="float16", options={"dropout_rate": 0.2, "softcap": 5.0}
    ),
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxattn")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, devices and back ends")
    check_parser = commands.add_parser("check", help="compare each back end with the reference")
    check_parser.add_argument(
        "--implementation",
        action="append",
        choices=IMPLEMENTATIONS,
        help="check only this back end, and fail if it is missing (may be repeated)",
    )
    plan_parser = commands.add_parser("plan", help="find the noise for an epsilon, or the reverse")
    plan.add_arguments(plan_parser)
    options = parser.parse_args(arguments)
    if options.command == "plan":
        try:
            plan.run(options)
        except (ValueError, OSError, ModuleNotFoundError) as error:
            plan_parser.exit(2, f"{plan_parser.prog}: error: {error}\n")
        return 0
    return _info() if options.command == "info" else _check(options.implementation)


def _info() -> int:
    print(f"{'python':16}{platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"{'jaxattn':16}{__version__}")
    for package in _PACKAGES:
        try:
            print(f"{package:16}{importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            print(f"{package:16}not installed")
    print(f"{'kernel cache':16}{cache.folder() or 'none'}\n\ndevices")
    for device in jax.devices():
        print(f"  {device!s:14} {device.device_kind}")
    print("\nback ends")
    for name in IMPLEMENTATIONS:
        available, detail = _status(name)
        print(f"  {name:15}{'available' if available else 'missing'}: {detail}")
    return 0


def _check(requested: list[str] | None) -> int:
    passed = failed = 0
    for name in requested or IMPLEMENTATIONS:
        available, detail = _status(name)
        print(f"{name}: {detail}" if available else f"{name}: missing: {detail}", flush=True)
        if not available:
            failed += requested is not None
            continue
        for title, case in _checks_for(name).items():
            ok, verdict = _run_check(case, name)
            print(f"  {'ok' if ok else 'FAILED':7}{title}: {verdict}", flush=True)
            passed, failed = passed + ok, failed + (not ok)
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


def _checks_for(implementation: str) -> dict[str, Case]:
    spec = selection.cuda_spec(implementation)
    if spec and families.requested_family() == families.HOPPER:
        return _CHECKS | _HOPPER_CHECKS
    if spec is None or spec.arch != specs.TURING_ARCH:
        return _CHECKS
    return {
        re.sub(r"b?float\d+", "float16", title): dataclasses.replace(case, dtype="float16")
        for title, case in _CHECKS.items()
    }


def _run_check(case: Case, implementation: str) -> tuple[bool, str]:
    arguments = case.arguments()
    try:
        errors = cases.expect(arguments, implementation).errors(
            cases.run(arguments, implementation)
        )
    except RuntimeError as error:
        return False, str(error)
    worst = max(errors, key=errors.__getitem__)
    what = worst if worst in ("out", "log_sum_exp") else f"{worst} gradient"
    return errors[worst] <= 1, f"error {errors[worst]:.2f} of the tolerance ({what})"


def _status(name: str) -> tuple[bool, str]:
    if name == "xla":
        return True, f"plain JAX on {jax.default_backend()}"
    try:
        detail = selection.FUSED[name].probe()
        cases.device_for(name)  # A GPU can be named for lowering without being there.
    except (RuntimeError, ValueError) as error:
        return False, str(error)
    return True, detail


if __name__ == "__main__":
    sys.exit(main())
