"""The sdist builds a wheel, and that wheel works away from the checkout."""

import os
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support import ROOT, run, run_python

USE = """
import jax, numpy, torch, jaxattn, torch_bridge
from jaxattn._backends import native
print(native.folder(), torch_bridge.__file__, jaxattn.__version__, torch_bridge.__version__)
x = numpy.ones((3, 2, 16), numpy.float16)
for name in ("cpu", "cuda_emulator"):
    assert (jaxattn.dot_product_attention(x, x, x, implementation=name) == 1).all()
assert (torch_bridge.scaled_dot_product_attention(*[torch.from_numpy(x)] * 3) == 1).all()
lowered = jax.jit(jaxattn.dot_product_attention).trace(x, x, x).lower(lowering_platforms=("cuda",))
assert "@jaxattn_cuda(" in lowered.as_text()
"""


@pytest.mark.slow
def test_sdist_to_wheel_to_use(tmp_path):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run_python(
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        ROOT,
        cwd=tmp_path,
        PATH=tools,
        PYTHONPATH="",
    )
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*-py3-none-*.whl")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".pyc", ".cubin"))]

    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    environment = {
        "PYTHONPATH": str(site),
        "JAXATTN_CACHE_DIR": str(tmp_path / "cache"),
        "JAXATTN_CUDA_ARCH": "sm80",
    }
    printed = run_python("-c", USE, cwd=tmp_path, **environment).stdout.split()
    assert printed[2:] == [wheel.name.split("-")[1]] * 2
    assert printed[:2] == [str(site / "jaxattn/_lib"), str(site / "torch_bridge/__init__.py")]
