"""Random programs of views, writes, indexing, branches, checkpoints and layers with tied weights.

A program is a list of statements. Each is a line of Python on variables that earlier lines made,
so a failure prints as source, and Hypothesis shrinks it by dropping lines and lowering numbers.
"""

import functools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.proofs.trials import weighted_sum

SIZE = 3  # Of every axis, so that a swapped axis changes no shape.

# `a` and `b` are variables. `i` holds two of the example's indices, `n` one as a scalar, `mask`
# its three flags, and `k` is a number below SIZE.
VIEWS = (
    *("{a}.T", "{a}.mT", "{a}[{k}]", "{a}[..., {k}:]", "{a}[None]", "{a}.view(-1)", "{a}.detach()"),
    *("{a}.diagonal()", "{a}.expand(3, 3)", "{a}.squeeze()", "{a}.narrow(-1, 1, 2)", "{a}.H"),
    *("{a}.reshape(-1)", "{a}.flatten()", "{a}.contiguous()", "{a}.reshape(3, -1)", "{a}.ravel()"),
    *("{a}.chunk(3)[{k}]", "{a}.as_strided((2,), (1,))", "torch.ops.aten.t({a})", "{a}.double()"),
)
INDEXING = (
    *("{a}[i]", "{a}[:, i]", "{a}[n]", "{a}[..., n]", "{a}[mask]", "{a}[:, mask]", "{a}[i, i]"),
    *("{a}[n, i]", "{a}[: n + 1]", "{a}[[2, 0]]", "{a}[None, i, None]", "{a}[{b} > 0]"),
    *("{a}.index_select(0, i % 3)", "{a}.index_fill(0, i, 0.5)", "{a}.take(i)"),
)
ARITHMETIC = (
    *("{a} * {b}", "{a} + {b}", "{a}.sin()", "{a} @ {b}", "{a}.softmax(-1)", "{a}.sum({k} - 1)"),
    *("{a}.clone()", "torch.zeros(3, 3, dtype=torch.float64)", "torch.stack([{a}, {b}, {a}])"),
    *("torch.where(mask, {a}, {b})", "{a}.cumprod(-1)", "{a}.sgn() + {b}", "m.w * {a}", "m.w.T"),
)
LAYERS = (
    *("m.linear({a})", "{a} @ m.linear.weight", "F.linear({a}, m.table.weight)", "m.norm({a})"),
    *("m.table(i % 3)", "m.table(n)", "F.conv1d({a}, m.kernel, padding=1)", "m.frozen({a})"),
    *("F.linear({a}, m.linear.weight.T, m.norm.bias)", "F.linear({a}, {b})", "m.linear.weight[n]"),
)
BRANCHES = (
    *("{a}.sin() if mask[{k}] else {b}", "{a} if {b}.sum() > 0.1 else -{a}", "{a} * int(n)"),
    "m.linear({a}) if mask.any() else {b}",
)
WRITES = (
    *("{a} += {b}", "{a} *= 0.5", "{a}.tanh_()", "{a}.relu_()", "{a}[{k}] = 0.25", "{a}.zero_()"),
    *("{a}[i] = {b}[:2].clone()", "{a}[n] = {b}[0].clone()", "{a}[n] += 1", "{a}[mask] = 0.5"),
    *("{a}[:, i] = {b}[:, :2].clone()", "{a}[..., mask] *= 2", "{a}.copy_({b}.clone())"),
    *("{a}.masked_fill_(mask, 0.5)", "{a}.clamp_(-0.3, 0.3)", "{a}.squeeze_()", "{a}.t_()"),
    *("torch._foreach_mul_([{a}], 2.0)", "{a}.index_fill_(0, i, 0.5)", "{a}.flatten()[0] = 0"),
    *("torch.add({b}.detach(), 1, out={a})", "{a}.data.mul_(2)", "{a}.cumsum_(-1)"),
)

_numbers = st.integers(0, 7)
_lines = st.tuples(
    st.sampled_from([ARITHMETIC, VIEWS, VIEWS, WRITES, WRITES, INDEXING, LAYERS, BRANCHES]).flatmap(
        st.sampled_from
    ),
    _numbers,
    _numbers,
    st.integers(0, SIZE - 1),
)
# A statement is a line, or a list of lines that run within a checkpoint.
statements = st.lists(
    st.one_of(_lines, _lines.map(tuple), _lines.map(lambda x: x), st.lists(_lines, max_size=3)),
    min_size=1,
    max_size=12,
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.frozen = nn.Linear(SIZE, SIZE), nn.Linear(SIZE, SIZE)
        self.table, self.norm = nn.Embedding(SIZE, SIZE, padding_idx=1), nn.LayerNorm(SIZE)
        self.w, self.kernel = (nn.Parameter(torch.randn([SIZE] * rank) / 2) for rank in (2, 3))
        self.frozen.requires_grad_(False)
        self.double()


def batch_of(count):
    indices = torch.stack([torch.randperm(SIZE)[:2] for _ in range(count)])
    return {
        "x": torch.randn(count, SIZE, SIZE, dtype=torch.float64),
        "i": indices - SIZE * torch.randint(2, indices.shape),  # Some count from the end.
        "n": torch.randint(SIZE, (count,)),
        "mask": torch.rand(count, SIZE) < 0.6,
    }


class Program:
    """A loss. `lines` is its source, without the statements that plain torch would refuse."""

    def __init__(self, drawn, runs):
        """`runs(loss_fn)` tells whether plain torch accepts a loss."""
        self.lines, self._variables = ["v0 = m.w * x", "v1 = m.linear(x)"], 2
        self._compiled = functools.cache(lambda source: compile(source, "<program>", "exec"))
        for statement in drawn:
            lines, variables = self.lines, self._variables
            self.lines = lines + self._source_of(statement)
            if not runs(self) or (isinstance(statement, list) and not runs(self.uncheckpointed)):
                self.lines, self._variables = lines, variables

    def __repr__(self):
        return "\n".join(self.lines)

    def uncheckpointed(self, model, batch):
        """In a checkpoint, torch misses a write into a saved tensor, and gives a wrong gradient."""
        return self(model, batch, lambda block, *args, use_reentrant: block(*args))

    def __call__(self, model, batch, checkpoint=checkpoint):
        scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "m": model}
        scope |= {name: x[0] for name, x in batch.items()}
        exec(self._compiled(repr(self)), scope)
        # Where a shape depends on data, `weighted_sum` splits the microbatch, so some skip it.
        values = [scope[f"v{i}"] for i in range(self._variables)]
        sums = [
            x.cos().sum() if i % 3 == 2 else weighted_sum(x.sin()) for i, x in enumerate(values)
        ]
        return sum(sums), None

    def _source_of(self, statement):
        names = [f"v{i}" for i in range(self._variables)]
        if isinstance(statement, tuple):
            line = _line(statement, names, f"v{self._variables}")
            self._variables = len(names)
            return [line]
        # A block writes only into its own tensors, because it runs twice.
        own = ["p", "q"]
        body = [_line(line, own, f"r{len(own)}") for line in statement]
        self._variables += 1
        result = f"v{self._variables - 1}"
        return [
            f"def block_{result}(p, q):",
            *(f"    {line}" for line in ("p, q = p * 2, q.sin()", *body)),
            f"    return {own[-1]}.sin() + p.sum() + q.sum()",
            f"{result} = checkpoint(block_{result}, {names[-1]} + 1, v0 + 1, use_reentrant=False)",
        ]


def _line(line, names, new_name):
    """Returns the source of a line. If it makes a variable, that joins `names`."""
    template, a, b, k = line
    source = template.format(a=names[~(a % len(names))], b=names[~(b % len(names))], k=k)
    if template in WRITES:
        return source
    names.append(new_name)
    return f"{new_name} = {source}"
