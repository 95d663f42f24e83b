"""Ranks training texts by their influence on a query, with a pretrained language model.

The score is the cosine between a text's gradient and the query's, after a random projection and
whitening. docs/recipes/influence.md explains why.
"""

import argparse
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from experiment import positive
from texts import paragraphs_of, read_text
from tqdm import tqdm

import torch_bridge

QUERY = "If an exception is raised in the try clause, the except handler runs, and then finally."
_TOPICS = ("try", "for", "lambda", "import", "integers", "dict", "assert", "del", "booleans")
_DAMPING = 0.1  # In units of one text's squared norm. Weaker directions are hardly shrunk.


def load_model(name: str) -> tuple[Any, Any]:
    """Returns the model, with only the matrices in its blocks trainable, and its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    # The gradients of the embeddings and the head match words, not meanings, and they are so large
    # that they would drown the rest.
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) or module is model.get_output_embeddings():
            module.requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim < 2:
            parameter.requires_grad_(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch_bridge.convert(model.to(device).eval()), tokenizer


def loss_fn(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The sum over a text's tokens. Its scale does not matter to a cosine."""
    logits = model(**batch, use_cache=False).logits[:, :-1]
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, 1:]
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def projected_gradients(
    model: Any, tokenizer: Any, texts: list[str], options: argparse.Namespace
) -> torch.Tensor:
    """Returns `[texts, options.dim]`. No text's whole gradient is kept."""
    first_token = tokenizer.bos_token or tokenizer.eos_token  # So that the first word is predicted.
    length = min(options.length + 1, model.config.max_position_embeddings)
    rows = []
    for start in tqdm(range(0, len(texts), options.batch_size), leave=False, unit="batch"):
        batch = tokenizer(
            [first_token + text for text in texts[start : start + options.batch_size]],
            add_special_tokens=False,
            padding=True,
            truncation=True,
            max_length=length,
            return_tensors="pt",
        )
        grads = torch_bridge.factored_grads(loss_fn, model, dict(batch.to(model.device)))
        rows.append(grads.project(options.dim).cpu())
        del grads  # Otherwise two batches' factors would be in memory at once.
    return torch.cat(rows)


def cosines(queries: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    """Returns `[queries, texts]`."""
    return F.normalize(queries) @ F.normalize(texts).T


def whitened_cosines(queries: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
    """Returns the cosines after shrinking the directions that many texts share, such as grammar.

    With the texts as the unit rows of G, both sides are multiplied by `(G.T @ G + damping)^-0.5`.
    """
    _, strengths, directions = torch.linalg.svd(F.normalize(texts), full_matrices=False)
    removed = 1 - (_DAMPING / (strengths**2 + _DAMPING)).sqrt()
    return cosines(*(x - (x @ directions.T * removed) @ directions for x in (queries, texts)))


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that decide how gradients are computed."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name or folder")
    add("--length", type=positive(int), default=48, help="tokens of a text that count")
    add("--batch-size", type=positive(int), default=16, help="texts in one backward pass")
    add("--dim", type=positive(int), default=16384, help="numbers kept of each text's gradient")
    return parser


def load_texts(path: Path | None, encoding: str) -> list[str]:
    if path is None:
        return paragraphs_of("\n\n".join(topics[name] for name in _TOPICS))
    if not (lines := [x.strip() for x in read_text(path, encoding).split("\n") if x.strip()]):
        raise ValueError(f"{path} holds no text")
    return lines


def main(argv: list[str] | None = None) -> None:
    add = (parser := argument_parser(__doc__)).add_argument
    add("--texts", type=Path, help="one text a line; if None, some of Python's language reference")
    add("--encoding", default="utf-8", help="of a file with no byte-order mark")
    add("--query", default=QUERY, help="the text whose loss is to be explained")
    add("--top", type=positive(int), default=5, help="how many texts to print")
    options = parser.parse_args(argv)
    if not options.query.strip():
        parser.error("--query holds no text")
    try:
        texts = load_texts(options.texts, options.encoding)
        model, tokenizer = load_model(options.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    rows = projected_gradients(model, tokenizer, [options.query, *texts], options)
    (scores,) = whitened_cosines(rows[:1], rows[1:])
    print(f"query: {options.query}\n\n{'cosine':>7}  text, of {len(texts)}")
    for i in scores.argsort(descending=True, stable=True)[: options.top].tolist():
        print(f"{scores[i]:7.3f}  {textwrap.shorten(texts[i], 90)}")


if __name__ == "__main__":
    main()
