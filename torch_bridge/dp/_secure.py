"""`secure_mode`'s noise as torch tensors."""

import concurrent.futures
import itertools

import torch

from jaxattn._mechanisms import secure
from torch_bridge.dp._randomness import Gaussian, Randomness, TensorSpec

# Values per chunk. A GPU's must be worth the kernel launches.
_CPU_CHUNK, _GPU_CHUNK = secure.CHUNK, 2**20


class SecureRandomness(secure.SecureRandomness, Randomness):
    def gaussian(self, *key: int) -> Gaussian:
        aes_key, nonces = self.aes_key(*key), itertools.count()

        def draw(spec: TensorSpec, deviation: float) -> torch.Tensor:
            noise = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
            chunks = noise.view(-1).split(_CPU_CHUNK if noise.is_cpu else _GPU_CHUNK)
            jobs = [(chunk, deviation, aes_key, next(nonces)) for chunk in chunks]
            threads = min(torch.get_num_threads(), len(jobs))
            # A GPU's kernels must be launched from this thread, on its current stream.
            if threads == 1 or not noise.is_cpu:
                for job in jobs:
                    _fill_with_gaussian(*job)
                return noise
            with concurrent.futures.ThreadPoolExecutor(threads) as pool:
                list(pool.map(lambda job: _fill_with_gaussian(*job), jobs))
            return noise

        return draw


def _fill_with_gaussian(chunk: torch.Tensor, deviation: float, key: bytes, nonce: int) -> None:
    """The bits come from the host, and the arithmetic runs on the vector's device."""
    if chunk.is_cpu:  # NumPy's logarithm and sine are vectorised for more CPUs than torch's.
        secure.fill_with_gaussian(chunk.numpy(), deviation, key, nonce)
        return
    kind = torch.int64 if chunk.dtype == torch.float64 else torch.int32
    shape = (2, secure.DRAWS, (len(chunk) + 1) // 2)
    words = torch.empty(shape, dtype=kind, device="cpu", pin_memory=chunk.is_cuda)
    secure.fill_with_bits(words.numpy(), key, nonce)
    on_device = words.to(chunk.device, non_blocking=chunk.is_cuda)
    secure.box_muller(torch, on_device.to(chunk.dtype), chunk, deviation)
