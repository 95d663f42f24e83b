"""Runs `python -m jaxattn check` under one tool of compute-sanitizer, for gpu_check.py.

Whether it can run here is decided beforehand, by a program that uses none of our kernels. So
nothing that happens in the check, and nothing that it prints, can turn a failure into a skip.
"""

import argparse
import os
import shutil
import subprocess
import sys

from supervisor import skip

from jaxattn._backends.cuda import families, specs

TOOLS = ("memcheck", "racecheck", "synccheck")
_FLAGS = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=attention_"]
# XLA's own allocator would hide an overrun inside its pool.
_UNPOOLED = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
_CONTROL = "import jax; (jax.numpy.ones(2) + 1).block_until_ready()"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--tool", choices=TOOLS, default=TOOLS[0])
    kinds = (families.PORTABLE, families.HOPPER)
    parser.add_argument("--family", choices=kinds, default=families.PORTABLE)
    options = parser.parse_args(argv)
    if not shutil.which("compute-sanitizer"):
        return skip("needs compute-sanitizer")
    needs_hopper = options.family == families.HOPPER and options.device == "cuda"
    if needs_hopper and specs.installed_spec().arch != families.HOPPER_ARCH:
        return skip("needs compute capability 9.0")

    def passes(*arguments: str) -> bool:
        command = ["compute-sanitizer", "--tool", options.tool, *_FLAGS, sys.executable, *arguments]
        environment = os.environ | _UNPOOLED | {"JAXATTN_CUDA_KERNELS": options.family}
        return subprocess.run(command, env=environment).returncode == 0

    if not passes("-c", _CONTROL):
        return skip("compute-sanitizer fails here even without our kernels")
    return 0 if passes("-m", "jaxattn", "check", f"--implementation={options.device}") else 1


if __name__ == "__main__":
    sys.exit(main())
