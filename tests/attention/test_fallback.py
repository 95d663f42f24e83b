"""Which back end a call gets, and what it says about it."""

import functools
import sys

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn._backends import cpu, native, selection
from jaxattn._backends.cuda import nvrtc
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.support import assert_conforms, assert_within_tolerance, kernel_calls

pytestmark = pytest.mark.usefixtures("fresh", "on_cpu")


def attention_arguments(arguments):
    return {name: x for name, x in arguments.items() if name != "loss_weights"}


def assert_falls_back(arguments, reason):
    choice = jaxattn.explain(**attention_arguments(arguments))
    assert choice.implementation == "xla"
    assert reason in choice.reason
    arrays, options = cases.split(arguments)
    function = functools.partial(cases.results_of, **options)
    with pytest.warns(UserWarning, match=reason) as caught:
        results = function(arrays)
    assert len(caught) == 1
    assert kernel_calls(function, arrays) == []  # A second warning would be an error here.
    assert_within_tolerance(results, arguments, "xla")


def test_the_default_on_the_cpu_is_the_simd_kernels():
    arrays, options = cases.split(Case().arguments())
    assert kernel_calls(functools.partial(cases.results_of, **options), arrays) == ["cpu", "cpu"]
    choice = jaxattn.explain(**attention_arguments(arrays))
    assert (choice.implementation, choice.reason, str(choice)) == ("cpu", None, "cpu")


@pytest.mark.parametrize(("dim", "value_dim"), [(513, 8), (8, 640), (4096, 4096)])
def test_a_large_head_dim_falls_back(dim, value_dim):
    arguments = Case(queries=9, keys=11, dim=dim, value_dim=value_dim).arguments()
    reason = f"head dims up to 512, got {max(dim, value_dim)}"
    assert_falls_back(arguments, reason)
    for name in ("cpu", "cuda_emulator", "cuda"):
        with pytest.raises(
            ValueError, match=f"implementation='{name}' cannot serve this call.*{reason}"
        ):
            jaxattn.dot_product_attention(**attention_arguments(arguments), implementation=name)


def test_float64_falls_back_and_keeps_its_accuracy():
    options = {"softcap": 3.0, "dropout_rate": 0.2, "is_causal": True}
    with jax.enable_x64(True):
        case = Case(
            queries=140,
            dtype="float64",
            bias="hts",
            mask="bts",
            sinks=True,
            lengths=True,
            options=options,
        )
        assert_falls_back(case.arguments(), "got float64")
        assert_conforms(case, "xla")


def test_a_missing_library_falls_back_in_both_passes(monkeypatch):
    monkeypatch.setattr(cpu, "register", lambda: native.load("absent"))
    assert_falls_back(Case(bias="hts", sinks=True).arguments(), "its library did not load")
    with pytest.raises(
        RuntimeError, match="implementation='cpu' is unavailable: its library did not load"
    ):
        cases.run(Case().arguments(), "cpu")


def test_a_fallback_at_lowering_keeps_per_example_gradients(monkeypatch):
    monkeypatch.setattr(cpu, "register", lambda: native.load("absent"))
    examples = [
        Case(bias="hts", sinks=True).arguments() | {"query": Case(seed=i).arguments()["query"]}
        for i in range(3)
    ]
    arrays, options = cases.split(examples[0])
    function = jax.vmap(lambda query: cases.results_of(arrays | {"query": query}, **options))
    with pytest.warns(UserWarning, match="falls back"):
        results = function(np.stack([example["query"] for example in examples]))
    for i, example in enumerate(examples):
        assert_within_tolerance({name: x[i] for name, x in results.items()}, example, "xla")


def lower_for(platform, **options):
    arrays, _ = cases.split(Case().arguments())
    function = jax.jit(functools.partial(cases.results_of, **options))
    return cases.kernel_calls(
        function.trace(arrays).lower(lowering_platforms=(platform,)).as_text()
    )


def without_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "_bindings", nvrtc._bindings.__wrapped__)


@pytest.mark.parametrize(
    ("arch", "damage", "reason"),
    [
        ("sm70", None, "compute capability 7.5, got 7.0"),
        ("sm75", None, "compute capability 8.0, got 7.5"),
        ("sm80", without_nvrtc, "NVRTC did not load"),
        ("sm990", None, "cannot compile for sm990"),
    ],
)
def test_a_gpu_that_cannot_be_served_falls_back(monkeypatch, arch, damage, reason):
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", arch)
    if damage:
        damage(monkeypatch)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert lower_for("cuda") == []
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=f"implementation='cuda' is unavailable.*{reason}"):
        lower_for("cuda", implementation="cuda")

    monkeypatch.setattr(selection, "platform_name", lambda device: "cuda")
    choice = jaxattn.explain(*[jax.ShapeDtypeStruct((5, 2, 8), np.float32)] * 3)
    assert choice.implementation == "xla"
    assert choice.reason in str(caught[0].message)


def test_another_platform_falls_back():
    with pytest.warns(UserWarning, match="no kernels for the tpu platform"):
        assert lower_for("tpu") == []


def test_a_named_back_end_on_the_wrong_device_is_refused(monkeypatch):
    monkeypatch.setenv("JAXATTN_CUDA_ARCH", "sm80")
    with pytest.raises(
        ValueError, match="implementation='cuda' needs its arrays on a cuda device, got cpu"
    ):
        lower_for("cpu", implementation="cuda")
    with pytest.raises(
        ValueError, match="implementation='cpu' needs its arrays on a cpu device, got cuda"
    ):
        lower_for("cuda", implementation="cpu")
