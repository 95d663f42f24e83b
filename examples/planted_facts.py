"""Measures how well the score of influence.py finds a planted fact from its paraphrase.

Twenty invented facts are planted among paragraphs of Python's language reference. A language model
wrote the facts and their paraphrases, which are in planted_facts.tsv. The baseline is BM25, from
the bm25s package.
"""

import csv
from pathlib import Path

import influence
import numpy as np
import torch
from experiment import positive
from texts import language_reference, paragraphs_of

FACTS = Path(__file__).with_suffix(".tsv")


def bm25_scores(queries: list[str], texts: list[str]) -> torch.Tensor:
    """Returns `[queries, texts]`, with the library's defaults: English stop words, no stemming."""
    import bm25s

    index = bm25s.BM25()
    index.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)
    words = bm25s.tokenize(queries, return_ids=False, show_progress=False)
    return torch.from_numpy(np.stack([index.get_scores(query) for query in words]))


def ranks_of_facts(scores: torch.Tensor) -> torch.Tensor:
    """Returns the rank of text `i` for query `i`, from 1. A tie counts against the fact."""
    return (~(scores < scores.diagonal()[:, None])).sum(1)


def main(argv: list[str] | None = None) -> None:
    parser = influence.argument_parser(__doc__)
    parser.add_argument("--paragraphs", type=positive(int), default=480, help="beside the facts")
    options = parser.parse_args(argv)
    header, *rows = csv.reader(FACTS.read_text("utf-8").splitlines(), delimiter="\t")
    facts, *paraphrases = zip(*rows, strict=True)
    texts = [*facts, *paragraphs_of(language_reference())[: options.paragraphs]]
    queries = [query for column in paraphrases for query in column]

    scores = {"BM25": bm25_scores(queries, texts)}
    model, tokenizer = influence.load_model(options.model)
    grads = [influence.projected_gradients(model, tokenizer, x, options) for x in (queries, texts)]
    scores["cosine"] = influence.cosines(*grads)
    scores["whitened cosine"] = influence.whitened_cosines(*grads)
    for i, kind in enumerate(header[1:]):
        print(f"\n{len(facts)} facts among {len(texts)} texts, from a {kind}")
        print(f"{'score':16}ranked first  in the top 5")
        for name, table in scores.items():
            ranks = ranks_of_facts(table.split(len(facts))[i])
            print(f"{name:16}{(ranks == 1).sum():12}{(ranks <= 5).sum():14}")


if __name__ == "__main__":
    main()
