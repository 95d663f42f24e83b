"""The memory of a private `SFTTrainer`, beside the plain one, which never forms its logits.

Both keep TRL's defaults, and train LoRA on one long example with a vocabulary of Gemma's size.
"""

import contextlib
import io
import tempfile
from typing import Any

import datasets
import torch
import transformers
import trl
from clipping_tasks import narrow_head
from measure import peak_megabytes

from torch_bridge import dp


class PrivateSFTTrainer(dp.PrivateTrainerMixin, trl.SFTTrainer):  # type: ignore[misc]
    pass


def training_megabytes(vocabulary: int, tokens: int, privacy: dict[str, Any] | None) -> float:
    """Returns how far two steps raise the process. `privacy` adds to the private settings."""
    task = narrow_head(1, vocab_size=vocabulary, tokens=tokens, lora=True)
    kind: Any = trl.SFTTrainer
    extra = {}
    if privacy is not None:
        settings: Any = privacy | {"noise_multiplier": 1.0, "target_delta": 1e-5}
        kind = PrivateSFTTrainer
        extra = {"privacy": dp.PrivacyArguments(max_grad_norm=1, accountant="rdp", **settings)}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = trl.SFTConfig(
            folder,
            per_device_train_batch_size=1,
            max_steps=2,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = kind(
            task.model,
            arguments,
            train_dataset=datasets.Dataset.from_dict({"input_ids": task.inputs.tolist()}),
            processing_class=transformers.ByT5Tokenizer(),
            **extra,
        )
        return peak_megabytes(trainer.train)


def compare(vocabulary: int = 256_000, tokens: int = 1024) -> dict[str, float]:
    """Prints a table, and returns each trainer's megabytes."""
    datasets.disable_progress_bars()
    torch.manual_seed(0)
    contenders: dict[str, dict[str, Any] | None] = {
        "plain": None,
        "private": {},
        "private, verify=False": {"verify": False},
    }
    for privacy in contenders.values():  # What a first run imports and loads would count too.
        training_megabytes(512, 8, privacy)
    peaks = {name: training_megabytes(vocabulary, tokens, x) for name, x in contenders.items()}
    print(f"\nSFTTrainer: the plain one takes {peaks['plain']:.0f} MB\n  {'':26}memory")
    for name, peak in peaks.items():
        print(f"  {name:26}{peak / max(peaks['plain'], 1):.2f}", flush=True)
    return peaks
