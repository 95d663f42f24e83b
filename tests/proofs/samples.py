"""Sample calls from torch's OpInfo and ModuleInfo databases, and ours where those have none."""

import collections
import functools
import warnings
from typing import Any, NamedTuple

import hypothesis
import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torch_bridge._per_sample.vmap.calls import name_of

MOST_ELEMENTS = 4000


class Call(NamedTuple):
    func: Any
    args: tuple
    kwargs: dict

    def tensors(self):
        return [x for x in pytree.tree_leaves(self[1:]) if isinstance(x, torch.Tensor)]

    def on(self, tensors):
        """The same call on other tensors."""
        rest = iter(tensors)
        return Call(self.func, *pytree.tree_map_only(torch.Tensor, lambda _: next(rest), self[1:]))

    def __call__(self):
        return self.func(*self.args, **self.kwargs)

    def __repr__(self):
        def short(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}"

        return f"{name_of(self.func)}{pytree.tree_map_only(torch.Tensor, short, self[1:])}"


@functools.cache
def databases():
    """Importing them would freeze torch's global flags and change Hypothesis' profile for good."""
    frozen = "__allow_nonbracketed_mutation_flag"
    before = getattr(torch.backends, frozen)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    setattr(torch.backends, frozen, before)
    hypothesis.settings.load_profile("seeded")
    return op_db, module_db


class _Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(Call(func, args, kwargs or {}))
        return func(*args, **kwargs or {})


def calls_of(info, dtype):
    """The samples of one OpInfo, as calls of its own function."""
    if dtype not in info.supported_dtypes("cpu"):
        return []
    with warnings.catch_warnings(action="ignore"):
        samples = list(info.sample_inputs_func(info, "cpu", dtype, False))
    calls = [Call(info.op, (x.input, *x.args), x.kwargs) for x in samples]
    return [call for call in calls if all(map(_is_small_and_dense, call.tensors()))]


def _is_small_and_dense(x):
    return x.layout == torch.strided and x.numel() <= MOST_ELEMENTS


@functools.cache
def _infos_by_name():
    found = collections.defaultdict(list)
    for info in databases()[0]:
        for name in (info.name, *(alias.name for alias in info.aliases)):
            if not name.startswith(("masked.", "sparse.", "special.")):
                found[name.removeprefix("nn.functional.")].append(info)
    return found


# The OpInfo whose samples suit a function that has none under its own name.
_SAMPLES_FROM = {
    "__eq__": "eq",
    "__and__": "bitwise_and",
    "__iand__": "bitwise_and",
    "__or__": "bitwise_or",
    "__ior__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__invert__": "bitwise_not",
    "__pow__": "pow",
    "__mod__": "remainder",
    "__floordiv__": "floor_divide",
    "__rdiv__": "__rdiv__",
    "__rtruediv__": "__rdiv__",
    "__matmul__": "matmul",
    "copy": "add",
    "type_as": "add",
    "zero": "zero_",
}


def calls_for(func, dtype):
    """Samples for one function of the table. Some do not suit it, and plain torch refuses those."""
    name = name_of(func).rpartition(".")[2]
    name = name if name.endswith("__") else name.removesuffix("_")
    calls = [Call(func, *arguments) for arguments in _own_arguments(name, dtype)]
    prefix = "linalg." if ".linalg." in name_of(func) else ""
    for info in _infos_by_name().get(prefix + _SAMPLES_FROM.get(name, name), ()):
        for call in calls_of(info, dtype):
            calls.append(call._replace(func=func))
            if getattr(info.op, "__name__", "") == "<lambda>":  # It may reorder the arguments.
                calls += [x._replace(func=func) for x in _inner_calls(call, name)]
    return calls


def _inner_calls(call, name):
    with _Recorder() as recorder, warnings.catch_warnings(action="ignore"):
        call.on([x.clone() for x in call.tensors()])()
    return [x for x in recorder.calls if name_of(x.func).endswith(f".{name}")][-1:]


_OF_ONE_TENSOR = """layout is_sparse is_sparse_csr is_quantized itemsize is_mps is_xpu is_xla
    is_complex element_size nelement ndimension is_contiguous requires_grad is_leaf data detach
    type cpu"""
_OF_ONE_NUMBER = "__bool__ is_nonzero item tolist __int__ __float__ __index__"


def _own_arguments(name, dtype):
    def x(*shape, dtype=dtype):
        return torch.testing.make_tensor(shape, dtype=dtype, device="cpu", low=-2, high=2)

    def ids(high, *shape):
        return torch.randint(high, shape)

    def mask(*shape):
        return torch.rand(shape) < 0.5

    positional = {
        **{name: [(x(2, 3),), (x(),)] for name in _OF_ONE_TENSOR.split()},
        **{name: [(x(),), (x(1, 1),), (x(2),)] for name in _OF_ONE_NUMBER.split()},
        **{name: [(x(2, 3), ())] for name in ("all", "any", "amax", "sum", "mean", "var")},
        "div": [(torch.ones(3, dtype=torch.uint8), torch.tensor(300))],
        "stride": [(x(5),), (x(5), 0)],
        "requires_grad": [(x(2, 3),), (x(2, 3), True)],
        "tensor": [([1.0, 2.0],)],
        "as_tensor": [([1.0, 2.0],), (x(2),)],
        "to": [(x(2, 3), torch.float32), (x(2, 3), x(4, dtype=torch.float32))],
        "where": [(x(2, 3), mask(3), 0.5), (mask(3), x(2, 3), 0.5), (mask(3), 2, x())],
        "_weight_norm": [(x(3, 4), x(3, 1), 0), (x(2, 3, 4), x(1, 1, 4), 2), (x(3, 4), x(), -1)],
        "histc": [(ids(5, 7).to(dtype), 5, 0, 4), (x(3, 7), 4, -1, 1)],
        "masked_scatter": [(x(4, 3), mask(4, 1), x(4, 3))],
        "batch_norm": [(x(2, 3, 4), x(3), x(3) ** 2 + 1, x(3), x(3))]
        if dtype.is_floating_point
        else [],
        "scaled_dot_product_attention": [
            (x(2, 3, 4, 8), x(2, 3, 5, 8), x(2, 3, 5, 8), extra)
            for extra in (None, x(4, 5), x(2, 1, 4, 5), mask(1, 3, 4, 5))
        ],
        "attention": [(x(2, 3, 4, 8), x(2, 3, 5, 8), x(2, 3, 5, 8))] * (dtype == torch.float32),
        "einsum": [
            ("ba, Ac", x(2, 3), x(4, 3)),
            ("...i,...i", x(2, 3), x(4, 2, 3)),
            ("ii,j", x(3, 3), x(2)),
            ("bhqd,bhkd->bhqk", x(2, 3, 4, 5), x(2, 3, 2, 5)),
        ],
    }.get(name, [])
    if name in ("__getitem__", "__setitem__"):
        cube, indices = x(3, 4, 4, 2), _indices(ids, mask)
        positional = [(cube, index) for index in indices]
        if name == "__setitem__":
            shapes = [cube[index].shape for index in indices]
            values = ([x(*shape), x(*shape[-1:]), x(), 1] for shape in shapes)
            positional = [(*y, z) for y, some in zip(positional, values, strict=True) for z in some]
    found = [(args, {}) for args in positional]
    if name == "_grouped_mm" and dtype == torch.float32:
        found.append(((x(6, 4), x(1, 4, 8)), {"offs": torch.tensor([6], dtype=torch.int32)}))
    if hasattr(F, name) and "inplace" in getattr(getattr(F, name), "__annotations__", ()):
        found.append(((x(2, 3),), {"inplace": True}))
    return found


def _indices(ids, mask):
    """For a tensor `[3, 4, 4, 2]`. No element is chosen twice, so an assignment has one result."""
    every, rows, columns = slice(None), torch.randperm(3)[:2], torch.randperm(4)[:2]
    return [
        *(1, np.int64(1), ..., None, (0, ..., 1), (every, slice(1, 3), None), True),
        *(rows, rows - 3, [2, 0], ids(3), (every, ids(4)), (ids(3), every, columns), ()),
        *((every, columns), (..., columns, every), (rows, columns), (every, columns, columns)),
        *((rows, every, columns), (rows[:, None], columns), (1, every, columns), (None, rows)),
        *((rows, None, columns), (every, [0, 3], 1), (rows, 1, columns), ([0, 1], every, [1, 3])),
        *(mask(3), mask(3, 4), (every, mask(4)), (..., mask(4, 2)), (1, mask(4, 4)), mask()),
        *((None, every, mask(4, 4), 0), (mask(3, 4, 4, 2),), (..., mask(4), None, 1)),
        *((torch.eye(3, 4).bool(), every, ids(2, 3)), (every, torch.arange(4)), np.array([2, 0])),
    ]
