"""Calls with functions have format 2. The others keep format 1, which older releases can run."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxattn
from tests.stored.write_format_2 import per_example_grads
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("on_cpu")


def versions_in(module):
    return re.findall(r"@jaxattn_cpu\(.*?\bversion = (\d+) : i64", module)


def test_a_jax_export_with_functions_runs():
    stored = (Path(__file__).parent / "format_2/cpu.jax").read_bytes()
    assert not re.findall(rb"(?:/[\w.-]+){2,}\.py\b", stored)
    exported = jax.export.deserialize(bytearray(stored))
    assert versions_in(exported.mlir_module()) == ["2", "2"]
    random = np.random.default_rng(0)
    x, table = (random.standard_normal(x.shape, np.float32) for x in exported.in_avals)
    expected = jax.jit(per_example_grads, static_argnums=2)(x, table, "xla")
    assert_close(exported.call(x, table), expected)


def test_a_call_without_a_function_still_has_format_1():
    x = jax.ShapeDtypeStruct((9, 2, 16), np.float32)
    module = jax.jit(jaxattn.dot_product_attention).lower(x, x, x).as_text()
    assert versions_in(module) == ["1"]
    assert "program" not in module
