"""The models and batches of the clipping benchmark. Weights and data are random."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
import transformers as tf

CONVERTED, CHUNKED = "ordinary, converted", "ordinary, chunked loss"
PEERS = ("vmap(grad)", "Opacus hooks", "Opacus ghost")
BACKENDS = ("eager", "inductor")


class Task(NamedTuple):
    model: Any
    inputs: torch.Tensor
    labels: torch.Tensor


class Setting(NamedTuple):
    make_task: Callable[[int], Task]  # From the batch size.
    batch_size: int = 16
    threads: int | None = None
    rounds: int = 7
    microbatch_size: int | None = None
    beside: tuple[str, ...] = (CONVERTED, *PEERS)  # What runs beside ours and the ordinary step.
    has_attention: bool = True
    backends: tuple[str, ...] = ()  # With each of these, both ours and the ordinary step compile.


def _sizes(layers: int, width: int, head_dim: int = 64, **more: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": width // head_dim,
        "intermediate_size": 4 * width,
        **more,
    }


def vit(batch: int, sizes: dict[str, Any]) -> Task:
    config = tf.ViTConfig.from_dict(sizes | {"num_labels": 10})
    images = torch.randn(batch, 3, *[sizes.get("image_size", 224)] * 2)
    return Task(tf.ViTForImageClassification(config), images, torch.randint(10, (batch,)))


def bert(batch: int, sizes: dict[str, Any] | None = None, tokens: int = 128) -> Task:
    config = tf.BertConfig.from_dict(sizes or _sizes(6, 768))
    inputs = torch.randint(1, config.vocab_size, (batch, tokens))
    return Task(tf.BertForSequenceClassification(config), inputs, torch.randint(2, (batch,)))


def decoder(batch: int, kind: str, sizes: dict[str, Any], tokens: int) -> Task:
    settings = {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    config = tf.AutoConfig.for_model(kind, **sizes, **settings)
    inputs, labels = torch.randint(config.vocab_size, (2, batch, tokens))
    return Task(tf.AutoModelForCausalLM.from_config(config), inputs, labels)


def fine_tuned(
    batch: int,
    kind: str = "llama",
    tokens: int = 64,
    checkpointing: bool = False,
    lora: bool = False,
    **sizes: Any,
) -> Task:
    task = decoder(batch, kind, _sizes(4, 512, vocab_size=8000) | sizes, tokens)
    if checkpointing:
        task.model.gradient_checkpointing_enable()
    if not lora:
        return task
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return task._replace(model=peft.get_peft_model(task.model, config))


def long_decoder(batch: int, tokens: int, dtype: torch.dtype, checkpointing: bool = False) -> Task:
    sizes: dict[str, Any] = _sizes(4 if checkpointing else 2, 256, vocab_size=2000)
    task = fine_tuned(batch, tokens=tokens, checkpointing=checkpointing, **sizes)
    return task._replace(model=task.model.to(dtype))


def narrow_head(batch: int, vocab_size: int = 100_000, tokens: int = 500, **more: Any) -> Task:
    """A decoder whose logits are nearly all of its memory and its arithmetic."""
    sizes = _sizes(2, 64, head_dim=32, vocab_size=vocab_size)
    return fine_tuned(batch, tokens=tokens, **sizes | more)


class Recurrent(torch.nn.Module):
    """Classifies a sequence of 128 features by the last state of two layers."""

    def __init__(self, kind: type[torch.nn.GRU | torch.nn.LSTM]) -> None:
        super().__init__()
        self.layers = kind(128, 256, num_layers=2, batch_first=True)
        self.head = torch.nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> Any:
        return types.SimpleNamespace(logits=self.head(self.layers(x)[0][:, -1]))


def recurrent(batch: int, kind: type[torch.nn.GRU | torch.nn.LSTM]) -> Task:
    return Task(Recurrent(kind), torch.randn(batch, 50, 128), torch.randint(10, (batch,)))


def standardised_resnet(batch: int) -> Task:
    """BiT, with one block in each stage: group norms, and convolutions of standardised weights."""
    config = tf.BitConfig.from_dict({"depths": [1, 1, 1, 1], "num_labels": 10})
    images = torch.randn(batch, 3, 64, 64)
    return Task(tf.BitForImageClassification(config), images, torch.randint(10, (batch,)))


_NARROW = _sizes(12, 64, head_dim=16, vocab_size=1000)
_TIED = _sizes(4, 512, vocab_size=8000, tie_word_embeddings=True)
_CIFAR = _sizes(6, 128, head_dim=32, image_size=32, patch_size=8)
_EXPERTS: dict[str, Any] = {
    "num_local_experts": 8,
    "num_key_value_heads": 8,
    "intermediate_size": 1024,
}
_with = functools.partial
_host_bound = _with(Setting, batch_size=2, threads=1, rounds=101, backends=BACKENDS)
_large_vocabulary = _with(Setting, batch_size=4, beside=(CHUNKED,))
_without_attention = _with(Setting, rounds=21, beside=(), has_attention=False)

SETTINGS = {
    # These have next to no arithmetic, so they show the host's time, which a GPU's user waits for.
    "narrow-Llama": _host_bound(_with(decoder, kind="llama", sizes=_NARROW, tokens=8)),
    "narrow-GPT-2": _host_bound(_with(decoder, kind="gpt2", sizes=_NARROW, tokens=8)),
    "narrow-BERT": _host_bound(_with(bert, sizes=_NARROW, tokens=8)),
    "CIFAR-ViT": Setting(_with(vit, sizes=_CIFAR), 32, rounds=61),
    "tied-Llama": Setting(_with(decoder, kind="llama", sizes=_TIED, tokens=100)),
    "ViT-S/16": Setting(_with(vit, sizes=_sizes(12, 384))),
    "BERT-6": Setting(bert),
    "distilgpt2": Setting(_with(decoder, kind="gpt2", sizes=_sizes(6, 768), tokens=128)),
    "checkpointed": Setting(_with(fine_tuned, checkpointing=True), 24),
    "checkpointed-LoRA": Setting(_with(fine_tuned, checkpointing=True, lora=True), 24),
    "LoRA": Setting(_with(fine_tuned, lora=True), 24, rounds=15),
    "8-experts": Setting(_with(fine_tuned, kind="mixtral", **_EXPERTS), 24),
    "large-vocabulary-LoRA": _large_vocabulary(_with(narrow_head, lora=True)),
    "large-vocabulary-tied": _large_vocabulary(_with(narrow_head, tie_word_embeddings=True)),
    "GRU": _without_attention(_with(recurrent, kind=torch.nn.GRU), 32),
    "LSTM": _without_attention(_with(recurrent, kind=torch.nn.LSTM), 32),
    "standardised-ResNet": _without_attention(standardised_resnet),
    **{
        f"{tokens}-tokens-{name}": Setting(
            _with(long_decoder, tokens=tokens, dtype=getattr(torch, name)), batch_size
        )
        for tokens, batch_size in ((512, 8), (2048, 2), (8192, 2))
        for name in ("float32", "bfloat16")
    },
    "4096-tokens-checkpointed": Setting(
        _with(long_decoder, tokens=4096, dtype=torch.float32, checkpointing=True),
        batch_size=4,
        rounds=5,
        microbatch_size=2,
    ),
}
