"""Fine-tunes a pretrained ViT with DP-SGD. The unit of privacy is one image."""

import argparse
from pathlib import Path
from typing import Any

import images
import numpy as np
import torch
import transformers
from experiment import argument_parser, positive
from torch.utils.data import TensorDataset
from torch_training import DEVICE, Batch, train_privately

# Weight matrices have many small entries, which the noise would swamp at the full learning rate.
_MATRIX_LEARNING_RATE_DIVISOR = 100


def load(arguments: argparse.Namespace) -> tuple[list[images.Example], list[images.Example]]:
    if arguments.cifar10:
        return images.load_cifar10(arguments.cifar10)
    return images.load_for_training(arguments.images, arguments.size)


def as_tensors(examples: list[images.Example], size: int) -> TensorDataset:
    pixels = torch.from_numpy(np.array([x.image.resize((size, size)) for x in examples]))
    return TensorDataset(pixels.permute(0, 3, 1, 2), torch.tensor([x.label for x in examples]))


def logits_of(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    return model(pixels / 127.5 - 1, interpolate_pos_encoding=True).logits


def loss_fn(model: Any, batch: Batch) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits_of(model, batch[0]), batch[1])


def accuracy(model: Any, batch: Batch) -> torch.Tensor:
    return (logits_of(model, batch[0]).argmax(1) == batch[1]).float().mean()


def main(argv: list[str] | None = None) -> None:
    parser = argument_parser("vit", __doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--images", type=Path, help="a folder with a subfolder for each class")
    source.add_argument(
        "--cifar10",
        type=Path,
        nargs="?",
        const=Path("runs/cifar-10-binary.tar.gz"),
        help="CIFAR-10, from this archive; a missing one is downloaded",
    )
    parser.add_argument("--model", default="google/vit-base-patch16-224", help="a name or folder")
    parser.add_argument("--size", type=positive(int), default=64, help="pixels; 224 on a GPU")
    parser.add_argument(
        "--train",
        choices=["vectors", "all"],
        default="vectors",
        help="what to train besides the head: biases and norms, or everything",
    )
    parser.set_defaults(epochs=4, batch_size=128, microbatch_size=64, learning_rate=5e-3)
    arguments = parser.parse_args(argv)
    try:
        training, held_out = load(arguments)
    except ValueError as error:
        parser.error(str(error))

    model: Any = transformers.ViTForImageClassification.from_pretrained(arguments.model)
    classes = 1 + max(x.label or 0 for x in training + held_out)
    model.classifier = head = torch.nn.Linear(model.config.hidden_size, classes)
    torch.nn.init.zeros_(head.weight)
    torch.nn.init.zeros_(head.bias)
    model.to(DEVICE)
    vectors = [p for p in model.vit.parameters() if p.ndim == 1]
    matrices = [
        p.requires_grad_(arguments.train == "all") for p in model.vit.parameters() if p.ndim > 1
    ]
    groups = [
        {"params": [*head.parameters(), *vectors]},
        {"params": matrices, "lr": arguments.learning_rate / _MATRIX_LEARNING_RATE_DIVISOR},
    ]
    optimizer = torch.optim.Adam(groups, arguments.learning_rate, fused=True)
    examples, tests = (as_tensors(x, arguments.size) for x in (training, held_out))
    train_privately(arguments, model, optimizer, examples, loss_fn, tests, "accuracy", accuracy)


if __name__ == "__main__":
    main()
