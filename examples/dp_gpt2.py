"""Fine-tunes all of distilgpt2 on a text file with DP-SGD, with its tied head and its dropout.

The unit of privacy is one window of tokens. Text that occurs in several windows is protected less.
"""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from experiment import argument_parser, positive
from texts import language_reference, read_text
from torch.utils.data import TensorDataset
from torch_training import DEVICE, Batch, train_privately


def windows_of(tokens: list[int], length: int, most: int) -> torch.Tensor:
    """Returns up to `most` random windows that do not overlap, each of `length + 1` tokens."""
    starts = list(range(0, len(tokens) - length, length + 1))
    if len(starts) < 10:
        raise ValueError(
            f"the text must fill ten windows of {length + 1} tokens, got {len(tokens)}"
        )
    random.Random(0).shuffle(starts)
    return torch.tensor([tokens[start : start + length + 1] for start in starts[:most]])


def loss_fn(model: Any, batch: Batch) -> torch.Tensor:
    inputs, labels = batch[0][:, :-1], batch[0][:, 1:]
    logits = model(inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main(argv: list[str] | None = None) -> None:
    parser = argument_parser("gpt2", __doc__)
    parser.add_argument("--text", type=Path, help="if None, the reference that Python's help shows")
    parser.add_argument("--encoding", default="utf-8", help="of a text with no byte-order mark")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or folder")
    parser.add_argument("--length", type=positive(int), default=32, help="tokens in a window")
    parser.add_argument("--windows", type=positive(int), default=2000, help="the most to use")
    parser.set_defaults(epochs=1, batch_size=100, microbatch_size=32, learning_rate=5e-4)
    arguments = parser.parse_args(argv)
    try:
        path = arguments.text
        text = read_text(path, arguments.encoding) if path else language_reference()
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        tokens = tokenizer(text, verbose=False).input_ids
        windows = windows_of(tokens, arguments.length, max(arguments.windows, 10))
    except ValueError as error:
        parser.error(str(error))

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    if arguments.length > (longest := model.config.max_position_embeddings):
        parser.error(f"--length must be at most {longest} for this model, got {arguments.length}")
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), arguments.learning_rate, fused=True)
    held_out, examples = map(TensorDataset, windows.tensor_split([len(windows) // 20 + 1]))
    train_privately(arguments, model, optimizer, examples, loss_fn, held_out, "loss", loss_fn)


if __name__ == "__main__":
    main()
