"""Attention for a block of queries, with every option, in torch's own functions.

It computes in at least float32, and its results match those of the `xla` back end.
"""

import functools

import torch
import torch.nn.functional as F

from jaxattn._backends import dropout
from jaxattn._core.operands import AXES, NO_LIMIT, Options
from jaxattn._score_functions.blocks import BLOCK, PARTIAL, VISIBLE
from jaxattn._score_functions.evaluate import evaluate
from jaxattn._score_functions.program import Functions
from torch_bridge._attention.steps import Tensors, accumulator_dtype


def attend_fused(options: Options, operands: Tensors, rows: range) -> torch.Tensor:
    """Like `attend`, but uses torch's scaled_dot_product_attention where the options allow.

    torch's function has no softcap, sinks or score functions, and draws its own dropout masks. Its
    fused kernels also lose a row's softmax sum to rounding when the bias is `finfo.min`.
    """
    is_empty = not all(operands[name].numel() for name in ("query", "key", "value"))
    if (
        is_empty
        or options.softcap
        or options.functions
        or operands.keys() & {"bias", "sinks", "seeds"}
    ):
        return attend(options, operands, rows)
    block = _block_of(operands, rows)
    query, key, value = _inputs(block, rows)
    visible = _visible(options, block, rows)
    shape, mask, is_empty_row = query.shape[:-1], None, None
    if visible is not None:
        # torch's kernels disagree on a query that sees no key.
        is_empty_row = ~visible.any(-1, keepdim=True)
        mask = (visible | is_empty_row).expand(*shape[:-2], -1, shape[-1], key.shape[-2])
        mask = _with_one_batch_axis(mask)
    query, key, value = map(_with_one_batch_axis, (query, key, value))
    out = F.scaled_dot_product_attention(query, key, value, mask, scale=options.scale)
    out = out.reshape(*shape, -1)
    return out if is_empty_row is None else out.masked_fill(is_empty_row, 0)


def attend(options: Options, operands: Tensors, rows: range) -> torch.Tensor:
    """Returns these rows of the output, which has derivatives of every order."""
    block = _block_of(operands, rows)
    query, key, value = _inputs(block, rows)
    weights, _, total = _softmax(options, block, rows, query, key)
    weights = weights / total.masked_fill(total == 0, 1)
    if "seeds" in block:
        rate = options.dropout_rate
        is_kept = _is_kept(block["seeds"], *_positions(block, rows), rate)
        weights = (weights * dropout.kept_scale(rate)).where(is_kept, 0)
    out = weights @ value
    return out.where(_unpadded_queries(block, rows), 0) if "query_lengths" in block else out


def stats(options: Options, operands: Tensors, rows: range) -> torch.Tensor:
    """Returns each row's softmax maximum and sum, which torch's function does not return."""
    block = _block_of(operands, rows)
    return torch.cat(_softmax(options, block, rows, *_inputs(block, rows)[:2])[1:], -1)


def log_sum_exp(options: Options, operands: Tensors, rows: range) -> torch.Tensor:
    """Returns each row's log-sum-exp, which has derivatives of every order."""
    maximum, total = stats(options, operands, rows).unbind(-1)
    return maximum + total.masked_fill(total == 0, 1).log()


def _softmax(
    options: Options, block: Tensors, rows: range, query: torch.Tensor, key: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the weights before they are normalised, and each row's maximum and sum."""
    logits = (query * options.scale) @ key.mT
    if options.softcap:
        logits = options.softcap * (logits / options.softcap).tanh()
    visible = _visible(options, block, rows)
    if options.functions and options.functions.score:
        inputs = [logits, *_terms(options.functions, block, rows)]
        if visible is not None:  # Zero the masked inputs, so that a NaN there reaches no gradient.
            inputs = [x.where(visible, 0) if x.is_floating_point() else x for x in inputs]
        (logits,) = evaluate(options.functions.score, torch, inputs[0], inputs[1:])
        logits = logits.to(query.device).expand(*query.shape[:-1], key.shape[-2])
    if "bias" in block:
        logits = logits + block["bias"]
    if visible is not None:
        logits = logits.where(visible, -torch.inf)
    sink = logits.new_full((*logits.shape[:-1], 1), -torch.inf)
    if "sinks" in block:
        sink = block["sinks"][..., None, None].expand(sink.shape)
    if "query_lengths" in block:
        sink = sink.where(_unpadded_queries(block, rows), -torch.inf)
    maximum = sink.detach()
    if logits.shape[-1]:
        maximum = maximum.maximum(logits.detach().amax(-1, keepdim=True))
    shift = maximum.masked_fill(maximum == -torch.inf, 0)
    weights = (logits - shift).exp()
    return weights, maximum, weights.sum(-1, keepdim=True) + (sink - shift).exp()


def batch_shape(operands: Tensors) -> torch.Size:
    rank = operands["query"].ndim - 3
    return torch.broadcast_shapes(*(x.shape[:rank] for x in operands.values()))


def _block_of(operands: Tensors, rows: range) -> Tensors:
    """Slices the per-query operands to `rows`, and shapes all to broadcast against the scores."""
    block, row_slice = dict(operands), slice(rows.start, rows.stop)
    if "mask" in block:  # Undo `expand`, because a padding mask is recognised by its shape.
        unexpanded = [slice(None if stride else 1) for stride in block["mask"].stride()[-3:]]
        block["mask"] = block["mask"][..., *unexpanded]
    for name, x in block.items():
        if not AXES[name]:
            block[name] = x[..., None, None, None]
        elif name in ("query_segments", "key_segments"):
            block[name] = x[..., None, :, None] if AXES[name] == "t" else x[..., None, None, :]
        if name in ("query", "bias", "mask", "query_segments") and block[name].shape[-2] > 1:
            block[name] = block[name][..., row_slice, :]
    return block


def _inputs(block: Tensors, rows: range) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns query, key and value with all batch axes and heads. Padding, even NaN, is zeroed."""
    accumulator, batch = accumulator_dtype(block["query"].dtype), batch_shape(block)
    query, key, value = (
        block[name].to(accumulator).expand(*batch, -1, -1, -1) for name in ("query", "key", "value")
    )
    if (group := query.shape[-3] // max(key.shape[-3], 1)) != 1:
        key, value = (x.repeat_interleave(group, -3) for x in (key, value))
    if "query_lengths" in block:
        query = query.where(_unpadded_queries(block, rows), 0)
    if "key_lengths" in block:
        is_real = _positions(block, rows)[1][:, None] < block["key_lengths"]
        key, value = key.where(is_real, 0), value.where(is_real, 0)
    if "mask" in block and block["mask"].shape[-2] == 1:
        key, value = key.where(block["mask"].mT, 0), value.where(block["mask"].mT, 0)
    return query, key, value


def _positions(block: Tensors, rows: range) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the queries' positions as `[rows, 1]`, and the keys' as `[keys]`."""
    device, keys = block["key"].device, block["key"].shape[-2]
    queries = torch.arange(rows.start, rows.stop, device=device)
    return queries[:, None], torch.arange(keys, device=device)


def _unpadded_queries(block: Tensors, rows: range) -> torch.Tensor:
    return _positions(block, rows)[0] < block["query_lengths"]


def _visible(options: Options, block: Tensors, rows: range) -> torch.Tensor | None:
    """Returns which keys each query sees, with the rank of the scores, or None if it sees all."""
    queries, keys = _positions(block, rows)
    masks = [block["mask"]] if "mask" in block else []
    if "query_lengths" in block:
        masks.append(_unpadded_queries(block, rows))
    if "key_lengths" in block:
        masks.append(keys < block["key_lengths"])
    if "query_segments" in block:
        masks.append(block["query_segments"] == block["key_segments"])
    diagonal, (left, right) = queries + block.get("query_offset", 0), options.window
    if left != NO_LIMIT:
        masks.append(keys >= diagonal - left)
    if right != NO_LIMIT:
        masks.append(keys <= diagonal + right)
    if options.functions and options.functions.mask:
        states = block["blocks"]
        for axis, index in ((-2, queries[:, 0]), (-1, keys)):
            states = states.index_select(axis, (index // BLOCK).clamp(max=states.shape[axis] - 1))
        terms = _terms(options.functions, block, rows)
        (mask,) = evaluate(options.functions.mask, torch, None, terms)
        masks.append(torch.where(states == PARTIAL, mask != 0, states == VISIBLE))
    if not masks:
        return None
    visible = functools.reduce(torch.logical_and, masks)
    return visible[(None,) * (block["query"].ndim - visible.ndim)]


def _terms(functions: Functions, block: Tensors, rows: range) -> list[torch.Tensor]:
    """Returns the functions' terms at these rows' scores."""
    queries, keys = _positions(block, rows)
    terms = []
    for name, term in zip(functions.names, functions.terms, strict=True):
        x = block[name]
        if term.kind == "diagonal" and x.shape[-1] > 1:
            x = x[..., keys - queries + (x.shape[-1] - len(keys))]
        elif term.kind != "dense":
            x = x.unsqueeze(-1 if term.kind == "query" else -2)
        has_all_rows = term.kind in ("query", "dense") and x.shape[-2] > 1
        terms.append(x[..., rows.start : rows.stop, :] if has_all_rows else x)
    return terms


def _with_one_batch_axis(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, *x.shape[-3:])


def _is_kept(
    seeds: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor, rate: float
) -> torch.Tensor:
    """Computes `dropout.is_kept` in int32, because torch has little arithmetic for uint32."""

    def shifted(x: torch.Tensor, bits: int) -> torch.Tensor:
        return (x >> bits) & ((1 << (32 - bits)) - 1)

    def scramble(x: torch.Tensor) -> torch.Tensor:
        first, second = (x - 2**32 for x in dropout.MULTIPLIERS)
        x = x * first
        return (x ^ shifted(x, 15)) * second

    def code(seed: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x = scramble(scramble(position.int() + 1) ^ seed[..., None, None])
        return x ^ shifted(x, 16)

    bits = scramble(code(seeds[..., 0], queries) ^ code(seeds[..., 1], keys))
    # Flipping the sign bit turns the unsigned order into the signed one.
    return (bits ^ -(2**31)) >= dropout.threshold(rate) - 2**31
