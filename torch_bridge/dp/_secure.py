"""`secure_mode`'s noise as torch tensors, made on all of the host's threads."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from jaxattn._mechanisms import secure
from torch_bridge.dp._randomness import Gaussian, Randomness, TensorSpec

# Values per chunk. A GPU's must be worth the kernel launches. Each chunk has a nonce of its own.
_CPU_CHUNK, _GPU_CHUNK = secure.CHUNK, 2**20
_PIECE = 2**21  # The bytes of a GPU's chunk that one thread fills.


class SecureRandomness(secure.SecureRandomness, Randomness):
    """Draws the noise from an AES keystream instead of torch's generators."""

    def gaussian(self, *key: int) -> Gaussian:
        aes_key, nonces = self.aes_key(*key), itertools.count()

        def draw(spec: TensorSpec, deviation: float) -> torch.Tensor:
            (noise,) = _draw([spec], deviation, aes_key, nonces)
            return noise

        return draw

    def gaussians(
        self, specs: Iterable[TensorSpec], deviation: float, *key: int
    ) -> Iterator[torch.Tensor]:
        return _draw(specs, deviation, self.aes_key(*key), itertools.count())


class _Chunk(NamedTuple):
    """Part of a tensor of noise, on which some threads are working."""

    jobs: list[Future[None]]
    finish: Callable[[], None]  # What is left for the caller's thread.
    completes: torch.Tensor | None = None  # The tensor, if this is its last chunk.


def _draw(
    specs: Iterable[TensorSpec], deviation: float, key: bytes, nonces: Iterator[int]
) -> Iterator[torch.Tensor]:
    """The threads work ahead, also into the next tensors, since few tensors alone occupy all."""
    threads, started = secure.host_threads(), collections.deque[_Chunk]()

    def finish_oldest() -> Iterator[torch.Tensor]:
        jobs, finish, completes = started.popleft()
        for job in jobs:
            job.result()
        finish()
        if completes is not None:
            yield completes

    with ThreadPoolExecutor(threads) as pool:
        for spec in specs:
            noise = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
            *parts, last = noise.view(-1).split(_CPU_CHUNK if noise.is_cpu else _GPU_CHUNK)
            for part in (*parts, last):
                chunk = _start(pool, part, deviation, key, next(nonces))
                started.append(chunk._replace(completes=noise) if part is last else chunk)
                while sum(len(x.jobs) for x in started) - len(started[0].jobs) >= 2 * threads:
                    yield from finish_oldest()
        while started:
            yield from finish_oldest()


def _start(pool: Executor, out: torch.Tensor, deviation: float, key: bytes, nonce: int) -> _Chunk:
    """The bits come from the host, and the arithmetic runs on the device of `out`."""
    if out.is_cpu:  # NumPy's logarithm and sine are vectorised for more CPUs than torch's.
        job = pool.submit(secure.fill_with_gaussian, out.numpy(), deviation, key, nonce)
        return _Chunk([job], lambda: None)
    kind = torch.int64 if out.dtype == torch.float64 else torch.int32
    shape = (2, secure.DRAWS, (len(out) + 1) // 2)
    words = torch.empty(shape, dtype=kind, device="cpu", pin_memory=out.is_cuda)
    memory = words.numpy().reshape(-1).view("uint8")
    jobs = [
        pool.submit(secure.fill_with_bits, memory[start : start + _PIECE], key, nonce, start)
        for start in range(0, len(memory), _PIECE)
    ]

    def finish() -> None:  # A GPU's kernels must be launched from this thread, on its stream.
        on_device = words.to(out.device, non_blocking=out.is_cuda)
        secure.box_muller(torch, on_device.to(out.dtype), out, deviation)

    return _Chunk(jobs, finish)
