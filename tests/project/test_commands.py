import jax
import pytest

from jaxattn import __main__ as commands
from jaxattn._backends import cpu
from tests.support import run_python

without_a_gpu = pytest.mark.skipif(
    jax.default_backend() == "gpu", reason="needs a machine without a GPU"
)


def test_import_needs_neither_torch_nor_cuda():
    modules = run_python("-c", "import sys, jaxattn; print(*sys.modules)").stdout.split()
    assert {"jaxattn", "torch", "cuda", "flax", "transformers"} & set(modules) == {"jaxattn"}


@without_a_gpu
def test_info_says_what_is_missing_and_why():
    lines = [
        " ".join(line.split())
        for line in run_python("-m", "jaxattn", "info", CXX="no-such-compiler").stdout.splitlines()
    ]
    assert f"jax {jax.__version__}" in lines
    assert "cpu:0 cpu" in lines
    assert f"cpu available: {cpu.instruction_sets()[0]} kernels" in lines
    assert (
        "cuda_emulator missing: it needs a C++ compiler, and no-such-compiler was not found; "
        "install one, or set CXX" in lines
    )
    assert any(line.startswith("cuda missing: JAX sees no CUDA device") for line in lines)


@without_a_gpu
@pytest.mark.slow
def test_check_passes_on_each_back_end_that_is_here(capsys):
    assert commands.main(["check"]) == 0
    assert capsys.readouterr().out.endswith("21 passed, 0 failed\n")
    assert commands.main(["check", "--implementation", "cuda"]) == 1


def test_check_fails_on_a_wrong_gradient(monkeypatch, capsys, fresh):
    def slightly_wrong(call, buffers, run=cpu.run):
        return {
            name: x * 1.001 if name == "key_grad" else x for name, x in run(call, buffers).items()
        }

    monkeypatch.setattr(cpu, "run", slightly_wrong)
    assert commands.main(["check", "--implementation", "cpu"]) == 1
    failure = next(line for line in capsys.readouterr().out.splitlines() if "FAILED" in line)
    assert "float32" in failure
    assert "key gradient" in failure
