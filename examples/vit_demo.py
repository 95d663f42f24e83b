"""Per-sample gradients of a pretrained ViT on real images, checked against a plain loop."""

import argparse
import copy
import logging
import logging.handlers
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from images import Example, load_digits, load_folder

import torch_bridge

Tensors = dict[str, torch.Tensor]

# Relative to the norm of a gradient. float32 rounding through twelve layers is ten times smaller.
TOLERANCE = 1e-3


def loss_fn(model: Any, batch: Tensors) -> torch.Tensor:
    return model(**batch).loss


def main() -> int:
    options = parse_arguments()
    try:
        examples = (
            load_folder(options.images, options.batch_size)
            if options.images
            else load_digits(options.batch_size)
        )
    except ValueError as error:
        sys.exit(f"error: {error}")
    device = choose_device()
    log = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("torch_bridge").addHandler(log)  # It logs which back end runs.
    logging.getLogger("torch_bridge").setLevel(logging.DEBUG)
    stock, batch = prepare(options.model, examples, device)
    converted = torch_bridge.convert(copy.deepcopy(stock))
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{options.model}: {stock.num_parameters():,} parameters, {len(examples)} images")
    grads = torch_bridge.per_sample_grads(loss_fn, converted, batch)
    for message in sorted({record.getMessage() for record in log.buffer}):
        print(f"{message}, on {where}\n")

    worst = report_norms_and_errors(grads, stock, batch, examples)
    del grads
    print(f"\nlargest error against the single-example loop: {worst:.1e} of a gradient's norm")
    ours, theirs = median_seconds(
        [
            lambda: torch_bridge.per_sample_grads(loss_fn, converted, batch),
            lambda: stock_vmap_grad(stock, batch),
        ],
        options.repeats,
    )
    print(f"jaxattn:                        {ours:8.3f} s")
    print(f"vmap(grad) on stock attention:  {theirs:8.3f} s  ({theirs / ours:.2f} times as long)")
    if not worst <= TOLERANCE:
        sys.exit(f"error: the gradients differ from the loop's by more than {TOLERANCE}")
    return 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images", type=Path, help="a folder of images (default: scikit-learn's digits)"
    )
    parser.add_argument("--batch-size", type=int, default=8, help="each takes 0.4 GB (default: 8)")
    parser.add_argument("--model", default="google/vit-base-patch16-224", help="a name or a folder")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each (default: 3)")
    options = parser.parse_args()
    if min(options.batch_size, options.repeats) < 1:
        parser.error("--batch-size and --repeats must be at least 1")
    return options


def choose_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    x = torch.ones(1, 1, 64, device="cuda")
    try:
        torch_bridge.scaled_dot_product_attention(x, x, x, implementation="cuda")
    except (RuntimeError, ValueError) as error:
        print(f"using the CPU: {error}")
        return "cpu"
    torch.backends.cudnn.allow_tf32 = False  # It would swamp the error that we report.
    return "cuda"


def prepare(name: str, examples: list[Example], device: str) -> tuple[Any, Tensors]:
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForImageClassification.from_pretrained(name)
    model = model.to(device).eval()
    processor = transformers.ViTImageProcessorPil.from_pretrained(name)
    pixels = processor([e.image for e in examples], return_tensors="pt").pixel_values.to(device)
    labels = [e.label for e in examples]
    if None in labels or max(label or 0 for label in labels) >= model.num_labels:
        with torch.no_grad():
            labels = model(pixels).logits.argmax(-1).tolist()
        print("the labels are the model's own predictions")
    return model, {"pixel_values": pixels, "labels": torch.tensor(labels, device=device)}


def report_norms_and_errors(
    grads: Tensors, stock: Any, batch: Tensors, examples: list[Example]
) -> float:
    parameters = dict(stock.named_parameters())
    width = max(len(example.name) for example in examples) + 2
    print(f"{'image':{width}}label  gradient norm     error")
    errors = []
    for i, example in enumerate(examples):
        loss = loss_fn(stock, {name: x[i : i + 1] for name, x in batch.items()})
        loop = dict(
            zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True)
        )
        size = norm([grad[i] for grad in grads.values()])
        errors.append(norm([grads[name][i] - loop[name] for name in loop]) / (size or 1))
        print(f"{example.name:{width}}{batch['labels'][i].item():5}{size:15.4f}{errors[-1]:10.1e}")
    return float(np.max(errors))


def norm(tensors: list[torch.Tensor]) -> float:
    return torch.stack([x.norm(dtype=torch.float64) for x in tensors]).norm().item()


def stock_vmap_grad(model: Any, batch: Tensors) -> Tensors:
    def loss(parameters: Tensors, example: Tensors) -> torch.Tensor:
        inputs = {name: x[None] for name, x in example.items()}
        return torch.func.functional_call(model, parameters, kwargs=inputs).loss

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # No batching rule.
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, batch)


def median_seconds(functions: list[Callable[[], object]], repeats: int) -> list[float]:
    """Times the functions in turn, so that load affects all alike. The first round warms up."""
    seconds: list[list[float]] = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, times in zip(functions, seconds, strict=True):
            start = time.perf_counter()
            function()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in seconds]


if __name__ == "__main__":
    sys.exit(main())
