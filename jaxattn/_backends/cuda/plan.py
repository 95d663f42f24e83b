"""Plans a call: the source to compile, the launches and the scratch. It needs no GPU."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxattn._backends.cuda import families, functions, split_k, tiling
from jaxattn._backends.cuda.functions import NO_FUNCTIONS
from jaxattn._backends.cuda.specs import TURING_ARCH, GpuSpec
from jaxattn._core.call import Call, Layout
from jaxattn._core.operands import ROW_OPERANDS, Arrays, Shape, Sizes, Variant
from jaxattn._score_functions.program import Functions

# Every CUDA call has format 2, because the kernels read fields of `Params` that format 1 lacks.
# Score and mask functions are compiled into the kernels, so `program` is empty.
_FORMAT = {"version": np.int64(2), "program": np.zeros(0, np.int64)}


class Launch(NamedTuple):
    entry: str
    blocks: int
    threads: int
    shared_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Specialisation:
    """The compile-time parameters of a kernel. Batch sizes and lengths are never among them."""

    backward: bool
    dtype: str
    head_dim: int
    value_dim: int
    bias_dtype: str | None = None
    mask: bool = False
    segments: bool = False
    dropout: bool = False
    softcap: bool = False
    split_float32: bool = False  # Three TF32 products in place of one.
    functions: Functions | None = None
    aligned: bool = True  # Every row starts and ends on a multiple of 16 bytes.
    family: str = families.PORTABLE

    @classmethod
    def of_variant(cls, variant: Variant, backward: bool) -> "Specialisation":
        """Returns the kernel for operands that are as well aligned as their head dims allow."""
        width = 4 if variant.dtype == "float32" else 2
        aligned = all(dim * width % 16 == 0 for dim in (variant.head_dim, variant.value_dim))
        return cls(backward, *variant, aligned, families.family_for(variant, aligned))

    @classmethod
    def of(cls, call: Call) -> "Specialisation":
        layouts = {**call.inputs, **call.outputs}
        aligned = all(_aligned(x) for name, x in layouts.items() if name in ROW_OPERANDS)
        variant, backward = Variant.of(call.options, call.inputs), "out_grad" in call.inputs
        return cls(backward, *variant, aligned, families.family_for(variant, aligned))

    @property
    def features(self) -> list[str]:
        flags = [name for name in ("mask", "segments", "dropout", "softcap") if getattr(self, name)]
        return [f"bias:{self.bias_dtype}", *flags] if self.bias_dtype else flags

    @property
    def signature(self) -> str:
        """Describes the kernel. The launcher checks this against the buffers that it gets."""
        direction, own = "backward" if self.backward else "forward", self.functions or NO_FUNCTIONS
        words = [direction, self.dtype, str(self.head_dim), str(self.value_dim), *self.features]
        words += ["blocks"] * bool(own.mask)
        words += [f"{name}:{term.dtype}" for name, term in zip(own.names, own.terms, strict=True)]
        return " ".join(words)

    @property
    def depth_splits(self) -> int:
        """How many warps share each row, each with a slice of the head dim."""
        return 4 if max(self.head_dim, self.value_dim) > tiling.WIDEST_UNSPLIT_DIM else 1

    def tiling(self, spec: GpuSpec) -> tiling.Tiling:
        if self.family == families.HOPPER:
            if self.backward:
                return tiling.hopper_backward_tiling(self.head_dim, bool(self.features))
            return tiling.hopper_forward_tiling(self.head_dim)
        multiple, own = 16 * self.depth_splits, self.functions or NO_FUNCTIONS
        budget = tiling.TileBudget(
            element_bytes=4 if self.dtype == "float32" else 2,
            head_dim=math.ceil(self.head_dim / multiple) * multiple,
            value_dim=math.ceil(self.value_dim / multiple) * multiple,
            depth_splits=self.depth_splits,
            accumulators=self._accumulator_registers(spec),
            scores=32 if self.split_float32 else 64,
            bias_bytes=np.dtype(self.bias_dtype).itemsize if self.bias_dtype else 0,
            mask=self.mask,
            segments=self.segments,
            term_kinds=tuple(term.kind for term in own.terms),
            has_term_grad_tile=bool(functions.terms_summed_over_keys(own)),
        )
        return (tiling.backward_tiling if self.backward else tiling.forward_tiling)(budget, spec)

    def _accumulator_registers(self, spec: GpuSpec) -> int:
        """Returns how many of a thread's 255 registers may hold accumulators.

        The rest go to fragments, which are larger in float32, to each feature's addresses, and to
        loads that cannot use cp.async. Larger figures made ptxas spill.
        """
        if self.depth_splits > 1 and self.backward:
            return 192  # Its tiles of scores are so small that features need few registers.
        if self.dtype == "float32" or not self.aligned or spec.arch == TURING_ARCH:
            return 144
        if self.dropout or self.softcap or self.functions or len(self.features) > 1:
            return 144
        return 160 if self.features else 192

    def source(self, spec: GpuSpec) -> str:
        tiles, on_hopper = self.tiling(spec), self.family == families.HOPPER
        own = self.functions or NO_FUNCTIONS
        constants = {
            "bool kHopper": int(on_hopper),
            "Dtype kDtype": f"Dtype::k{self.dtype.capitalize()}",
            "Dtype kBiasDtype": f"Dtype::k{(self.bias_dtype or self.dtype).capitalize()}",
            "int kHeadDim": self.head_dim,
            "int kValueDim": self.value_dim,
            "int kDepthSplits": self.depth_splits,
            "bool kHasBias": int(self.bias_dtype is not None),
            "bool kHasMask": int(self.mask),
            "bool kHasSegments": int(self.segments),
            "bool kHasDropout": int(self.dropout),
            "bool kHasSoftcap": int(self.softcap),
            "bool kHasScoreFunction": int(own.score is not None),
            "bool kHasScoreSlope": int(functions.has_score_slope(own)),
            "bool kHasMaskFunction": int(own.mask is not None),
            "int kTerms": len(own.terms),
            "bool kSplitFloat32": int(self.split_float32),
            "bool kAligned": int(self.aligned),
            "int kThreads": 32 * tiles.warps,
            "int kQueryTile": tiles.query_tile,
            "int kKeyTile": tiles.key_tile,
            "int kSharedBytes": tiles.shared_bytes,
        }
        if self.backward:
            constants |= {
                "int kDimSplits": tiles.dim_splits,
                "int kStages": tiles.stages,
                "bool kReloadsKeys": int(tiles.reloads_keys),
                "int kQueryGradTileFloats": tiles.query_grad_tile_floats,
                "int kKeyGradsTileFloats": tiles.key_grads_tile_floats,
                "bool kHasTermGradTile": int(bool(functions.terms_summed_over_keys(own))),
            }
        headers = ["hopper/" * on_hopper + ("backward.cuh" if self.backward else "forward.cuh")]
        headers += ["term_grads.cuh"] * bool(self.backward and own.differentiable)
        lines = [
            *["#define JAXATTN_TURING"] * (spec.arch == TURING_ARCH),
            '#include "common_ffi/params.h"',
            "namespace jaxattn {",
            *(f"[[maybe_unused]] constexpr {name} = {value};" for name, value in constants.items()),
            "}",
            '#include "cuda_ffi/kernels/function_ops.cuh"',
            "namespace jaxattn {",
            *functions.definitions(own),
            "}",
            *(f'#include "cuda_ffi/kernels/{header}"' for header in headers),
        ]
        return "\n".join(lines) + "\n"


@dataclasses.dataclass(frozen=True)
class LaunchPlan:
    """All that a custom call needs: the kernels' source, their launches and their scratch."""

    call: Call
    source: str
    launches: tuple[Launch, ...]
    scratch: dict[str, int]
    attributes: dict[str, Any]

    def emit(self, target: str, buffers: Arrays, **attributes: Any) -> Arrays:
        return self.call.emit(
            target,
            buffers,
            self.scratch,
            entries=" ".join(launch.entry for launch in self.launches),
            launches=np.array([n for launch in self.launches for n in launch[1:]], np.int64),
            **_FORMAT,
            **self.attributes,
            **attributes,
        )


class Schedule(NamedTuple):
    """The part of a plan that depends on the call's sizes. launches.h explains the tilings."""

    launches: tuple[Launch, ...]
    scratch: dict[str, int]
    tiling: tuple[int, int, int] | None = None
    head_tiling: tuple[int, int, int] | None = None


def plan(call: Call, spec: GpuSpec) -> LaunchPlan:
    kernel, bias_grad = Specialisation.of(call), call.outputs.get("bias_grad")
    names = (kernel.functions or NO_FUNCTIONS).names
    term_grads = tuple(name for name in names if f"{name}_grad" in call.outputs)
    planned = schedule(kernel, call.sizes, bias_grad.shape if bias_grad else None, spec, term_grads)
    attributes: dict[str, Any] = {"signature": kernel.signature, "aligned": kernel.aligned}
    for name in ("tiling", "head_tiling"):
        if numbers := getattr(planned, name):
            attributes[name] = np.array(numbers, np.int64)
    return LaunchPlan(call, kernel.source(spec), planned.launches, planned.scratch, attributes)


_cached_tiling = functools.cache(Specialisation.tiling)


def schedule(
    kernel: Specialisation,
    sizes: Sizes,
    bias_grad: Shape | None,
    spec: GpuSpec,
    term_grads: tuple[str, ...] = (),
    splits: split_k.Splits | None = None,
) -> Schedule:
    """Returns the kernel launches of one pass, and the scratch that they need.

    `term_grads` names the terms that get a gradient. `splits` overrides split-K's own choice.
    """
    tiles = _cached_tiling(kernel, spec)
    examples = math.prod(sizes.batch)
    pairs = examples * sizes.heads
    query_tiles = math.ceil(sizes.queries / tiles.query_tile)
    block = (32 * tiles.warps, tiles.shared_bytes)
    if not kernel.backward:
        return Schedule((Launch("attention_forward", pairs * query_tiles, *block),), {})

    key_pairs, key_tiles = examples * sizes.key_heads, math.ceil(sizes.keys / tiles.key_tile)
    slots = spec.multiprocessors * tiles.resident_blocks(spec)
    query_grad_floats = pairs * query_tiles * tiles.query_grad_tile_floats
    key_grads_floats = key_pairs * key_tiles * tiles.key_grads_tile_floats
    work = split_k.BackwardWork(
        key_pairs,
        group_size=sizes.heads // sizes.key_heads,
        key_tiles=key_tiles,
        queries_in_key_tiles=sizes.queries / tiles.key_tile,
        query_grad_bytes=4 * query_grad_floats,
        key_grads_bytes=4 * key_grads_floats,
    )
    splits = splits or split_k.backward_splits(work, slots)
    each_round = Launch("attention_backward", key_pairs * math.prod(splits), *block)
    launches = [
        Launch("attention_row_terms", pairs * query_tiles, 8 * tiles.query_tile),
        *[each_round] * splits.rounds,
        Launch("attention_query_grad", pairs * query_tiles, 32 * tiles.warps),
    ]
    if bias_grad:
        *groups, rows, _ = bias_grad
        blocks = math.prod(groups) * math.ceil(rows / tiles.query_tile) * key_tiles
        launches.append(Launch("attention_bias_grad", blocks, *block))
    scratch = {
        "row_terms": 4 * pairs * query_tiles * tiles.query_tile,
        "query_grad_parts": splits.keys * query_grad_floats,
    }
    if kernel.functions and term_grads:
        blocks = pairs * split_k.term_grad_splits(pairs, key_tiles, slots)
        launches.append(Launch("attention_term_grads", blocks, *block))
        if vectors := len({*term_grads} & {*functions.terms_summed_over_keys(kernel.functions)}):
            length, threads = sizes.queries + sizes.keys, 32 * tiles.warps
            pieces = math.ceil((length - 1) / threads)
            launches.append(Launch("attention_term_sums", pairs * pieces, threads))
            scratch["term_grad_parts"] = vectors * blocks * length
    head_tiling = None
    if splits.heads > 1 or splits.rounds > 1:
        launches.append(Launch("attention_key_grads", 2 * key_pairs * key_tiles, 32 * tiles.warps))
        scratch["key_grad_parts"] = splits.heads * key_grads_floats
        head_tiling = (splits.heads, tiles.key_tile, tiles.key_grads_tile_floats)
    key_tiling = (splits.keys, tiles.query_tile, tiles.query_grad_tile_floats)
    return Schedule(tuple(launches), scratch, key_tiling, head_tiling)


def _aligned(x: Layout) -> bool:
    counts = (x.offset, x.shape[-1], *x.effective_strides()[:-1])
    return all(n * x.dtype.itemsize % 16 == 0 for n in counts)
