"""Times the Hopper kernels against the portable ones, forward plus backward, on a Hopper GPU."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from measure import Ratio, take_turns, write_whole
from supervisor import skip

import jaxattn
from jaxattn._backends.cuda import families, specs

# Batch size, tokens, heads, head dim, and whether attention is causal.
SHAPES = {
    "ViT-B": (64, 197, 12, 64, False),
    "GPT-2": (16, 1024, 12, 64, True),
    "wide": (4, 4096, 16, 128, False),
    "Llama": (2, 8192, 32, 128, True),
}
_TINY = {"tiny": (1, 16, 1, 64, True)}
_ROUNDS, _CALLS = 7, 5  # Launches queue, as they do in training.


def compiled_step(
    family: str, implementation: str, x: jax.Array, causal: bool
) -> Callable[[], Any]:
    options: dict[str, Any] = {"is_causal": causal, "implementation": implementation}

    def loss(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        out = jaxattn.dot_product_attention(query, key, value, **options)
        return out.astype(jnp.float32).sum()

    jax.clear_caches()  # The variable is read when a call is lowered.
    with mock.patch.dict(os.environ, JAXATTN_CUDA_KERNELS=family):
        step = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
    return lambda: jax.block_until_ready([step(x, x, x) for _ in range(_CALLS)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--rehearse", action="store_true", help="one tiny shape")
    options = parser.parse_args()
    implementation = "cuda" if options.device == "cuda" else "cuda_emulator"
    if implementation == "cuda" and specs.installed_spec().arch != families.HOPPER_ARCH:
        return skip("needs compute capability 9.0")
    speed_ups = {}
    for name, (*shape, causal) in (_TINY if options.rehearse else SHAPES).items():
        with jax.default_device(jax.devices(options.device)[0]):
            x = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
            names = (families.PORTABLE, families.HOPPER)
            steps = {family: compiled_step(family, implementation, x, causal) for family in names}
            take_turns(steps, 1)
            times = take_turns(steps, _ROUNDS)
        ratio = Ratio.of(times[families.PORTABLE], times[families.HOPPER])
        medians = [f"{n} {1e3 * statistics.median(t) / _CALLS:.3f} ms" for n, t in times.items()]
        print(f"{name} {shape}: {', '.join(medians)}; speed-up {ratio}", flush=True)
        speed_ups[name] = ratio.median
        write_whole(options.output / "families.json", json.dumps(speed_ups))
    return 0


if __name__ == "__main__":
    sys.exit(main())
