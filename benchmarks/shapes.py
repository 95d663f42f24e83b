"""The attention calls that the benchmark times, named after models."""

import dataclasses
import functools
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    queries: int
    heads: int
    dim: int
    keys: int = 0  # As many as the queries, unless given.
    key_heads: int = 0
    causal: bool = False
    padded: bool = False  # Each example has from half to all of the keys.
    bias: str | None = None  # "fixed" or "learned", and shared by the examples.
    window: int | None = None
    dropout: float = 0.0
    dtype: str = "float32"

    def but(self, **changes: Any) -> "Shape":
        return dataclasses.replace(self, **changes)

    def __str__(self) -> str:
        return f"{self.name} [{self.batch},{self.queries},{self.heads},{self.dim}]"

    @property
    def lengths(self) -> Any:
        keys = self.keys or self.queries
        return np.linspace(keys, keys // 2 if self.padded else keys, self.batch).astype(np.int32)

    @property
    def flops(self) -> float:
        """Those that are of use: padding does not count."""
        pairs = int(self.lengths.sum()) * self.queries / (2 if self.causal else 1)
        pairs = self.batch * self.queries * self.window if self.window else pairs
        return 14 * self.heads * self.dim * pairs

    def inputs(self) -> dict[str, Any]:
        """As [batch, length, heads, dim], and the bias as [1, heads, queries, keys]."""
        keys = self.keys or self.queries
        like_query = (self.batch, self.queries, self.heads, self.dim)
        like_key = (self.batch, keys, self.key_heads or self.heads, self.dim)
        shapes = {"query": like_query, "key": like_key, "value": like_key, "out_grad": like_query}
        if self.bias:
            shapes["bias"] = (1, self.heads, self.queries, keys)
        return {name: _normal(x, seed) for seed, (name, x) in enumerate(shapes.items())}


@functools.lru_cache(5)  # One shape's inputs serve all its contenders.
def _normal(shape: tuple[int, ...], seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


VIT = Shape("ViT-B", 16, 197, 12, 64)
GPT2 = Shape("GPT-2", 4, 1024, 12, 64, causal=True)
SHAPES = [
    VIT,
    GPT2,
    Shape("long", 1, 4096, 8, 64, causal=True),
    Shape("wide", 2, 1024, 8, 128),
    Shape("BERT-128", 32, 128, 12, 64, padded=True),
    Shape("BERT-512", 4, 512, 12, 64, padded=True),
    Shape("T5", 4, 512, 8, 64, bias="fixed"),
    Shape("Llama", 2, 1024, 16, 128, key_heads=4, causal=True),
    Shape("UNet", 4, 4096, 8, 40, keys=77),
]
