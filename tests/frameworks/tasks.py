"""Tiny models of transformers' task heads, each with a collator and examples of any length."""

import string
from collections.abc import Callable
from typing import NamedTuple

import tokenizers
import torch
import transformers

VOCABULARY = 32
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "pad_token_id": 0}
_SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_SPECIAL = {"bos_token_id": None, "eos_token_id": None}


def tokenizer(side="right"):
    """One token for each letter."""
    names = ["[PAD]", "[MASK]", "[UNK]", *string.ascii_lowercase]
    model = tokenizers.models.WordLevel({x: i for i, x in enumerate(names)}, "[UNK]")
    (backend := tokenizers.Tokenizer(model)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", mask_token="[MASK]", padding_side=side
    )


def tokens(length, seed):
    return torch.randint(3, 29, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def encoder(head, family="Bert", **changes):
    config = getattr(transformers, f"{family}Config")(**_SIZES | _NO_DROPOUT | changes)
    return getattr(transformers, f"{family}For{head}")(config)


def decoder(head="CausalLM", family="Llama", **changes):
    config = getattr(transformers, f"{family}Config")(**_SIZES | _SPECIAL | changes)
    return getattr(transformers, f"{family}For{head}")(config)


def longrope():
    """Switches its frequencies past 12 tokens, which lies below the shortest padded length."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    lengths = {"original_max_position_embeddings": 12, "max_position_embeddings": 64}
    return decoder(family="Phi3", rope_parameters=rope, **lengths)


def gpt2(**changes):
    sizes = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes | dropout | _SPECIAL | changes)
    )


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


def text_collator(side, ignores_padding):
    tokenize = tokenizer(side)

    def collate(rows):
        batch = tokenize([x["text"] for x in rows], padding=True, return_tensors="pt")
        fill = -100 if ignores_padding else 0
        return {**batch, "labels": batch["input_ids"].where(batch["attention_mask"] > 0, fill)}

    return collate


def text(ids):
    return {"text": " ".join(string.ascii_lowercase[i - 3] for i in ids)}


def plain(ids):
    return {"input_ids": ids}


def labelled(ids):
    return {"input_ids": ids, "labels": ids[0] % 2}


def padding(side="right"):
    return transformers.DataCollatorWithPadding(tokenizer(side))


def causal(side="right"):
    return transformers.DataCollatorForLanguageModeling(tokenizer(side), mlm=False)


class Task(NamedTuple):
    make_model: Callable
    make_collator: Callable
    example_of: Callable
    is_masked: bool  # Whether its loss ignores the padding that its collator adds.
    length: int | None = 16  # What a private trainer pads short examples to.

    def model(self):
        torch.manual_seed(0)
        return self.make_model()

    def examples(self, lengths):
        return [self.example_of(tokens(n, seed)) for seed, n in enumerate(lengths)]


TASKS = {
    "question answering": Task(
        lambda: encoder("QuestionAnswering"),
        padding,
        lambda ids: {"input_ids": ids, "start_positions": 1, "end_positions": 2},
        is_masked=False,
        length=None,
    ),
    "longrope": Task(longrope, causal, plain, is_masked=False, length=12),
    "text, padded on the left": Task(gpt2, lambda: text_collator("left", True), text, False),
    "text, with pad labels": Task(decoder, lambda: text_collator("right", False), text, False),
    "causal": Task(decoder, causal, plain, True),
    "a short position table": Task(lambda: gpt2(n_positions=41), causal, plain, True),
    "classification": Task(lambda: encoder("SequenceClassification"), padding, labelled, True),
    "several labels": Task(
        lambda: encoder("SequenceClassification", num_labels=5),
        padding,
        lambda ids: {"input_ids": ids, "labels": [float(i % 2) for i in (2 * ids)[:5]]},
        is_masked=True,
    ),
    "tagging": Task(
        lambda: encoder("TokenClassification", "Roberta", max_position_embeddings=42),
        lambda: transformers.DataCollatorForTokenClassification(tokenizer()),
        lambda ids: {"input_ids": ids, "labels": [i % 2 for i in ids]},
        is_masked=True,
    ),
    "convolution over the padding": Task(
        lambda: encoder("SequenceClassification", "ConvBert", embedding_size=16),
        padding,
        labelled,
        is_masked=False,
        length=None,
    ),
    "the last token, without a pad token": Task(
        lambda: decoder("SequenceClassification", pad_token_id=None),
        padding,
        labelled,
        is_masked=False,
        length=None,
    ),
    "two lengths": Task(
        t5,
        lambda: transformers.DataCollatorForSeq2Seq(tokenizer()),
        lambda ids: {"input_ids": ids, "labels": ids[: 2 + ids[0] % 3 * len(ids) // 3]},
        is_masked=True,
    ),
}
