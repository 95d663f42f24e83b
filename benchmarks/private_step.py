"""Times a private bfloat16 GPT-2 training step against an ordinary one and one by `vmap(grad)`.

The weights and tokens are random, and dropout is on. Each step ends in AdamW's update, and the
private ones clip and add noise as `torch_bridge.dp` does. Only ours runs on a converted model, with
the plain loss and with a compiled one. The last batch has a vocabulary of Qwen's size.
"""

import argparse
import copy
import functools
import json
import statistics
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from measure import Ratio, raised, seconds, take_turns, write_whole

import torch_bridge

Grads = dict[str, torch.Tensor]
ClippedSum = Callable[[Any, torch.Tensor], Grads]

ORDINARY, OURS, COMPILED, VMAP = "ordinary", "clipped_grad_sum", "compiled", "vmap(grad)"
LARGE_VOCABULARY = "large vocabulary"
BOUND, NOISE_MULTIPLIER = 1.0, 1.0
_TOLERANCE = 0.05  # Between two clipped sums, from rounding the activations to bfloat16.
_TINY = {"n_layer": 1, "n_embd": 32, "n_head": 2}
# Examples, tokens and the vocabulary, for GPT-2's own and for a large one.
_SIZES = [(8, 1024, 50_257), (32, 256, 50_257), (32, 128, 50_257)], (4, 1024, 152_000)
_TINY_SIZES = [(3, 8, 64)], (2, 8, 96)


def loss_fn(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def by_factors(model: Any, tokens: torch.Tensor, loss: Any = loss_fn) -> Grads:
    return torch_bridge.clipped_grad_sum(loss, model, tokens, max_grad_norm=BOUND).grads


def by_vmap(model: Any, tokens: torch.Tensor) -> Grads:
    def loss(weights: Grads, row: torch.Tensor) -> torch.Tensor:
        return loss_fn(lambda x: torch.func.functional_call(model, weights, (x,)), row[None])

    weights = {name: p.detach() for name, p in model.named_parameters()}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of torch's slow paths.
        each = torch.func.vmap(torch.func.grad(loss), (None, 0), randomness="different")
        grads = each(weights, tokens)
    parts = [x.flatten(1).norm(dim=1, dtype=torch.float32) for x in grads.values()]
    scales = (BOUND / torch.stack(parts).norm(dim=0)).clamp(max=1).bfloat16()
    return {name: torch.tensordot(scales, x, 1).float() for name, x in grads.items()}


def by_loop(model: Any, tokens: torch.Tensor) -> Grads:
    weights = dict(model.named_parameters())
    sums = {name: torch.zeros_like(p, dtype=torch.float32) for name, p in weights.items()}
    for row in tokens:
        grads = torch.autograd.grad(loss_fn(model, row[None]), list(weights.values()))
        scale = min(1.0, BOUND / norm_of(grads))
        for total, grad in zip(sums.values(), grads, strict=True):
            total.add_(grad, alpha=scale)
    return sums


def norm_of(tensors: Iterable[torch.Tensor]) -> float:
    return torch.stack([x.norm(dtype=torch.float32) for x in tensors]).norm().item()


def check_against_loop(
    clipped_sum: ClippedSum, model: Any, stock: Any, tokens: torch.Tensor
) -> None:
    """Raises unless the sum matches a loop's, on two examples and without dropout."""
    try:
        found, expected = clipped_sum(model.eval(), tokens[:2]), by_loop(stock.eval(), tokens[:2])
    finally:
        model.train(), stock.train()
    share = norm_of(found[n] - x for n, x in expected.items()) / norm_of(expected.values())
    if not share <= _TOLERANCE:
        raise ValueError(f"its sum differs from a loop's by {share:.1e} of the norm")


def training_step(
    model: Any, tokens: torch.Tensor, clipped_sum: ClippedSum | None
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)  # The models stay equal.

    def step() -> None:
        if clipped_sum is None:
            loss_fn(model, tokens).backward()
        else:
            sums = clipped_sum(model, tokens)
            for name, p in model.named_parameters():
                total = sums.pop(name)
                total += torch.empty_like(total).normal_(0, NOISE_MULTIPLIER * BOUND)
                p.grad = torch.empty_like(p).copy_(total.div_(len(tokens)))
        optimizer.step()
        optimizer.zero_grad()
        if tokens.is_cuda:
            torch.cuda.synchronize()

    return step


def compare(
    stock: Any, converted: Any, compiled_loss: Any, tokens: torch.Tensor, rounds: int
) -> dict[str, Any]:
    """Returns each contender's time and memory, or what it raised."""
    contenders: dict[str, tuple[Any, ClippedSum | None]] = {
        ORDINARY: (stock, None),
        OURS: (converted, by_factors),
        COMPILED: (converted, functools.partial(by_factors, loss=compiled_loss)),
        VMAP: (stock, by_vmap),
    }
    steps, results = {}, dict[str, Any]()
    for name, (model, clipped_sum) in contenders.items():
        try:
            if clipped_sum:
                check_against_loop(clipped_sum, model, stock, tokens)
            step = training_step(model, tokens, clipped_sum)
            # It compiles, and allocates the optimizer's state. A CUDA graph takes two more steps.
            results[name] = {"first_seconds": seconds(step)}
            step()
            step()
            results[name]["peak_megabytes"] = peak_on_the_gpu(step) if tokens.is_cuda else None
            steps[name] = step
        except Exception as error:
            if name != VMAP:
                raise
            results[name] = {"fault": raised(error)}
            model.zero_grad()
    times = take_turns(steps, rounds)
    for name, own in times.items():
        results[name]["milliseconds"] = 1e3 * statistics.median(own)
        results[name]["ratio"] = Ratio.of(own, times[ORDINARY])._asdict()
    return results


def peak_on_the_gpu(step: Callable[[], None]) -> int:
    """Returns the megabytes that a step allocates beyond the weights and the optimizers' state."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) // 10**6


def row(shape: str, name: str, result: dict[str, Any]) -> str:
    cells = result.get("fault") or (
        f"{result['milliseconds']:8.1f}  {Ratio(**result['ratio'])!s:22}"
        f"{result['peak_megabytes'] or '-':>7}{result['first_seconds']:14.1f}"
    )
    return f"{shape:28}{name:18}{cells}"


def models(device: str, vocabulary: int, is_tiny: bool) -> tuple[Any, Any]:
    """Returns GPT-2 as it is, and converted."""
    settings: dict[str, Any] = {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    settings |= {"vocab_size": vocabulary, **(_TINY if is_tiny else {})}
    with torch.device(device):
        stock: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_dict(settings))
    return stock.bfloat16(), torch_bridge.convert(copy.deepcopy(stock))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model, on few tokens")
    parser.add_argument("--backend", default="eager", help="inductor takes minutes for each batch")
    parser.add_argument("--mode", help="for torch.compile: reduce-overhead uses CUDA graphs")
    options = parser.parse_args(argv)
    compiled = torch_bridge.compile(loss_fn, options.backend, mode=options.mode, fullgraph=True)
    usual, large = _TINY_SIZES if options.rehearse else _SIZES

    torch.manual_seed(0)
    columns = f"{'ms':>8}  {'of the ordinary step':22}{'peak MB':>7}{'first step, s':>14}"
    print(f"{'batch':46}{columns}", flush=True)
    record = {}
    for sizes, suffix in ((usual, ""), ([large], f", {LARGE_VOCABULARY}")):
        stock, converted = models(options.device, sizes[0][2], options.rehearse)
        for examples, length, vocabulary in sizes:
            tokens = torch.randint(vocabulary, (examples, length + 1), device=options.device)
            shape = f"{examples} x {length}{suffix}"
            record[shape] = compare(stock, converted, compiled, tokens, options.rounds)
            print(*(row(shape, *x) for x in record[shape].items()), sep="\n", flush=True)
            write_whole(options.output / "private_step.json", json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
