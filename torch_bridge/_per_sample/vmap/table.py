"""The table of the calls that may run under vmap. Any other call takes the slow path.

`tests/proofs` compares every entry with a loop over single examples, and fails for an entry that it
has no samples for. An entry with a rule covers only the arguments that the rule accepts.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_bridge._attention.entry import attention
from torch_bridge._compat import functorch, operators, packing
from torch_bridge._per_sample.layers import expert_products, quantised
from torch_bridge._per_sample.vmap import branches, folding, indexing, packed, rewrites
from torch_bridge._per_sample.vmap.rewrites import have_axes, have_one_dtype, only_if

_T: Any = torch.Tensor


class Result(enum.Enum):
    """How a call's result relates to its first operand."""

    NEW = enum.auto()  # It has memory of its own, or is that very operand.
    VIEW = enum.auto()
    VIEW_OR_COPY = enum.auto()  # The operand's strides decide.
    WRITTEN = enum.auto()
    NEW_BUT_MAY_WRITE = enum.auto()  # Some options make the call update another operand.


class Entry(NamedTuple):
    """How a call runs: by plain vmap, or by a `rule`, which may decline with NotImplemented."""

    result: Result
    rule: Callable[..., Any] | None = None
    takes_runner: bool = False  # Whether the rule's first argument is the microbatch's `Runner`.
    # Whether the mode's fast path may run it: it writes nothing, takes no list of tensors, and is
    # also correct if no operand is mapped.
    is_simple: bool = False


TABLE: dict[Any, Entry] = {}
_SIMPLE_RULES = (
    None,
    rewrites.with_type_promotion,
    rewrites.multiply_or_divide,
    rewrites.contiguous,
)


def _named(names: str) -> Iterator[Any]:
    """Yields the function, the method or attribute, and the one in `F`, that has each name."""
    for name in names.split():
        module, _, name = name.rpartition(".")
        module = "Tensor" if name.startswith("__") else module
        places = {"": (torch, _T, F), "Tensor": (_T,), "F": (F,)}.get(module)
        for place in places or (getattr(torch, module),):
            attribute = getattr(place, name, None)
            if callable(attribute):
                yield attribute
            elif place is _T and attribute is not None:
                yield attribute.__get__


def _add(
    *calls: Any,
    rule: Callable[..., Any] | None = None,
    result: Result = Result.NEW,
    takes_runner: bool = False,
    is_simple: bool = True,
) -> None:
    is_simple = is_simple and rule in _SIMPLE_RULES and result is not Result.WRITTEN
    for names in calls:
        for func in _named(names) if isinstance(names, str) else (names,):
            TABLE[func] = Entry(result, rule, takes_runner, is_simple)


def _are_shared(*args: Any, **kwargs: Any) -> bool:
    return not any(map(functorch.is_mapped, rewrites.tensors_in(args, kwargs)))


def _takes_shared_values(target: Any, *args: Any, **kwargs: Any) -> bool:
    return _are_shared(*args, **kwargs)


def _adds_its_input(*args: Any, beta: Any = 1, **kwargs: Any) -> bool:
    # At zero, torch ignores a NaN in the input. For integers, it rounds the factors.
    return beta != 0 and all(map(torch.is_floating_point, rewrites.tensors_in(args, kwargs)))


def _reduces_an_axis_or_compares_two(*args: Any, **kwargs: Any) -> bool:
    is_whole = len(args) == 1 and not kwargs
    return is_whole or len(rewrites.tensors_in(args, kwargs)) == 2 or have_axes(*args, **kwargs)


def _searches_for_a_tensor(a: Any = None, b: Any = None, /, *args: Any, **kwargs: Any) -> bool:
    return isinstance(a, _T) and isinstance(b, _T) and have_axes(a, b, *args, **kwargs)


def _are_two_of_one_dtype(a: Any, b: Any) -> bool:
    return isinstance(b, _T) and a.dtype == b.dtype  # Otherwise vmap writes into a promoted copy.


def _has_a_constant_count(input: Any, repeats: Any = None, *args: Any, **kwargs: Any) -> bool:
    return type(repeats) is int and have_axes(input)


# These give equal results for equal operands. So what they compute from parameters alone is the
# same for all examples, and may scale a weight that the examples share.
PURE = frozenset(
    _named(
        """view view_as reshape reshape_as flatten squeeze unsqueeze expand expand_as permute
        transpose t T mT contiguous clone detach to type_as Tensor.float Tensor.double
        Tensor.half Tensor.bfloat16 cat stack flip tril triu F.pad add sub mul multiply div
        true_divide neg abs sign sqrt rsqrt square reciprocal pow exp log tanh sigmoid round clamp
        clamp_min clamp_max maximum minimum where masked_fill relu F.softplus softmax __rsub__
        __rtruediv__ __pow__ sum mean var std norm max min amax linalg.norm linalg.vector_norm
        F.normalize dot vdot matmul __matmul__ mm einsum outer"""
    )
) | {operators.weight_norm}

# Metadata. Those in `METADATA_CALLS` never reach the table.
_add("Tensor.layout Tensor.is_sparse Tensor.is_sparse_csr Tensor.is_quantized Tensor.itemsize")
_add("Tensor.is_mps Tensor.is_xpu Tensor.is_xla is_complex element_size nelement ndimension stride")
_add("is_contiguous")
_add("requires_grad is_leaf", rule=rewrites.of_all_examples)
_add("requires_grad_", _T.requires_grad.__set__, rule=rewrites.set_requires_grad)

# Values that Python reads, and shapes that depend on values.
_add("__bool__ is_nonzero", rule=branches.truth, takes_runner=True)
_add("item tolist __int__ __float__ __index__", rule=branches.python_value, takes_runner=True)
_add("nonzero argwhere", rule=branches.nonzero, takes_runner=True)
_add(packing.pack, rule=packed.pack, takes_runner=True)

# New tensors.
_add("arange tensor as_tensor zeros ones full empty eye linspace", rule=only_if(_are_shared))
_add("zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty clone")
_add("Tensor.float Tensor.double Tensor.half Tensor.bfloat16 Tensor.long Tensor.int Tensor.bool")
_add("to Tensor.cpu Tensor.type type_as")

# Random numbers, which vmap draws for each example.
_add("rand randn randint rand_like randn_like", is_simple=False)
_add("F.dropout F.dropout1d F.dropout2d")

# Views.
_add(
    """view view_as expand expand_as broadcast_to permute movedim transpose swapaxes t T mT
    unsqueeze unflatten narrow select split chunk tensor_split unbind Tensor.unfold diagonal detach
    view_as_real view_as_complex real imag""",
    result=Result.VIEW,
)
_add("squeeze", rule=only_if(have_axes), result=Result.VIEW)
_add("atleast_2d", rule=only_if(lambda x: isinstance(x, _T)), result=Result.VIEW)
_add("Tensor.data", rule=rewrites.data, result=Result.VIEW)
_add("reshape reshape_as flatten", result=Result.VIEW_OR_COPY)
_add("contiguous", rule=rewrites.contiguous, result=Result.VIEW_OR_COPY)
_add("__getitem__", rule=indexing.select, takes_runner=True)  # The mode knows a basic index.

# Elementwise functions.
_add(
    """abs neg sign sqrt rsqrt square reciprocal exp expm1 log log1p log2 sin cos acos tanh sigmoid
    erf atan sinh cosh log10 floor ceil round
    isnan isinf isfinite nan_to_num logical_not __invert__ relu F.gelu F.silu
    F.softplus F.logsigmoid F.leaky_relu F.elu F.hardtanh F.relu6"""
)
_add("F.hardsigmoid F.hardswish F.mish", rule=rewrites.activation)
_add(
    """add sub remainder pow maximum minimum eq ne lt le gt ge greater logical_and logical_or __eq__
    __and__ __or__ __xor__ __rsub__ __pow__ __rpow__ __mod__""",
    rule=rewrites.with_type_promotion,
)
_add("__rtruediv__", rule=only_if(have_one_dtype, rewrites.number_over_tensor))
_add("mul multiply div true_divide floor_divide __floordiv__", rule=rewrites.multiply_or_divide)
_add("clamp clip clamp_min clamp_max lerp addcmul polar", rule=only_if(have_one_dtype))
_add("where", rule=rewrites.where)
_add("masked_fill", rule=rewrites.masked_fill)
_add("masked_scatter", rule=rewrites.masked_scatter)

# Reductions, and other functions of whole axes.
_add("sum mean")
_add(
    """prod amax amin argmax argmin all any var std logsumexp cumsum cummax diff sort argsort topk
    flip roll tril triu repeat tile norm linalg.norm linalg.vector_norm F.normalize""",
    rule=only_if(have_axes),
)
_add("max min", rule=only_if(_reduces_an_axis_or_compares_two, rewrites.extremum))
_add("softmax log_softmax F.glu", rule=folding.along_an_axis)
_add("cat concat concatenate stack", is_simple=False)
_add("repeat_interleave", rule=only_if(_has_a_constant_count))
_add("F.pad", rule=folding.pad)

# Lookups.
_add("gather index_select scatter scatter_add index_add index_copy", rule=only_if(have_axes))
_add("searchsorted bucketize", rule=only_if(_searches_for_a_tensor))
_add("F.embedding", rule=folding.embedding, result=Result.NEW_BUT_MAY_WRITE)
_add("F.one_hot", rule=folding.one_hot)
_add("histc", rule=expert_products.histc)

# Products.
_add("matmul __matmul__ mm bmm", rule=rewrites.matmul)
_add("addmm baddbmm", rule=only_if(_adds_its_input, rewrites.with_autocast))
_add("F.linear", rule=rewrites.with_autocast)
_add("F.conv1d F.conv2d F.conv3d F.conv_transpose1d F.conv_transpose2d", rule=rewrites.convolution)
_add("einsum", rule=folding.einsum)
_add("dot vdot", rule=rewrites.dot)
_add("outer")
_add("linalg.solve_triangular")
_add(operators.grouped_mm, rule=expert_products.grouped_mm)

# Layers and losses.
_add(attention, quantised.bitsandbytes_layer, is_simple=False)  # These step out of vmap.
_add("F.scaled_dot_product_attention", rule=folding.attention)
_add("F.layer_norm F.rms_norm", rule=folding.over_the_last_axes)
_add("F.cosine_similarity", rule=folding.cosine_similarity)
_add("F.prelu", rule=rewrites.with_autocast)
_add("F.group_norm", rule=folding.over_the_channels)
_add(
    "F.batch_norm F.instance_norm", rule=folding.over_the_channels, result=Result.NEW_BUT_MAY_WRITE
)
_add(operators.weight_norm, rule=rewrites.weight_norm)
_add("F.max_pool1d F.avg_pool1d F.adaptive_avg_pool1d", rule=folding.over_the_batch_axis(2, 3))
_add("F.max_pool2d F.avg_pool2d F.adaptive_avg_pool2d", rule=folding.over_the_batch_axis(4))
_add("F.unfold F.pixel_shuffle", rule=folding.over_the_batch_axis(4))
_add("F.interpolate", rule=folding.over_the_batch_axis(3, 4, 5))
_add("F.cross_entropy F.nll_loss", rule=folding.classification_loss)
_add(
    """F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.kl_div F.binary_cross_entropy
    F.binary_cross_entropy_with_logits""",
    rule=folding.elementwise_loss,
)

# Writes.
_add("add_ sub_ copy_ zero_ relu_", result=Result.WRITTEN)
_add("mul_ div_", rule=rewrites.multiply_or_divide_in_place, result=Result.WRITTEN)
_add("__iand__ __ior__", rule=only_if(_are_two_of_one_dtype), result=Result.WRITTEN)
_add("normal_ uniform_ bernoulli_ fill_", rule=only_if(_takes_shared_values), result=Result.WRITTEN)
_add("masked_fill_", rule=rewrites.masked_fill_in_place, result=Result.WRITTEN)
_add("__setitem__", rule=indexing.assign, result=Result.WRITTEN, takes_runner=True)
for _name in "clamp tril triu scatter scatter_add index_add index_copy masked_scatter".split():  # noqa: SIM905
    _rule = rewrites.by_copying(TABLE[getattr(_T, _name)].rule)
    _add(f"Tensor.{_name}_", rule=_rule, result=Result.WRITTEN)
