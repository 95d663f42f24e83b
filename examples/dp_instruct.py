"""Teaches a pretrained language model to follow instructions, with LoRA and DP-SGD.

The unit of privacy is one instruction with its response.
"""

import argparse
import math
import random
from pathlib import Path
from typing import Any

import instructions
import peft
import torch
import transformers
from experiment import Record, argument_parser, positive

import torch_bridge

_IGNORED_LABEL = -100
_FEWEST_EXAMPLES = 10


def tokenized(pair: instructions.Pair, tokenizer: Any, length: int) -> dict[str, list[int]]:
    """Only the response and the token that ends it count towards the loss."""
    if tokenizer.chat_template:
        encoded = tokenizer.apply_chat_template(pair.turns(), add_generation_prompt=True)
        prompt = encoded["input_ids"]
    else:
        text = "".join(f"{turn['content']}\n" for turn in pair.turns())
        prompt = tokenizer.encode(text, add_special_tokens=False)
        prompt = [tokenizer.bos_token_id, *prompt] if tokenizer.bos_token else prompt
    response = [*tokenizer.encode(pair.response, add_special_tokens=False), tokenizer.eos_token_id]
    labels = [_IGNORED_LABEL] * len(prompt) + response
    return {"input_ids": (prompt + response)[:length], "labels": labels[:length]}


def load(arguments: argparse.Namespace, tokenizer: Any) -> tuple[list[Any], list[Any]]:
    """Returns the training examples and the held-out ones."""
    path = arguments.data
    pairs = instructions.read_json(path) if path else instructions.from_docstrings()
    examples = [tokenized(pair, tokenizer, arguments.length) for pair in pairs]
    examples = [x for x in examples if x["labels"][-1] != _IGNORED_LABEL]
    if left_out := len(pairs) - len(examples):
        print(f"left out {left_out} examples whose instruction fills --length {arguments.length}")
    if len(examples) < _FEWEST_EXAMPLES:
        raise ValueError(f"there must be {_FEWEST_EXAMPLES} examples or more, got {len(examples)}")
    random.Random(0).shuffle(examples)
    held_out = min(arguments.held_out, len(examples) // 10)
    if arguments.batch_size > (count := len(examples) - held_out):
        raise ValueError(f"--batch-size must be at most the {count} training examples")
    return examples[held_out:], examples[:held_out]


def parser_of_flags() -> argparse.ArgumentParser:
    parser = argument_parser("instruct", __doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a JSON or JSON Lines file; if None, Python's docstrings")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or folder")
    add("--length", type=positive(int), default=64, help="the most tokens in an example")
    add("--held-out", type=positive(int), default=200, help="examples; at most a tenth of all")
    add("--rank", type=positive(int), default=8, help="of the LoRA adapters")
    add("--steps", type=positive(int), help="in place of --epochs")
    add("--evaluations", type=positive(int), default=4, help="how many, besides one at the start")
    add("--float32", action="store_true", help="in place of bfloat16")
    add("--no-privacy", action="store_true", help="the baseline: no clipping and no noise")
    parser.set_defaults(epochs=1, batch_size=64, microbatch_size=16, learning_rate=5e-3)
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = (parser := parser_of_flags()).parse_args(argv)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    try:
        examples, held_out = load(arguments, tokenizer)
    except ValueError as error:
        parser.error(str(error))

    torch.manual_seed(0)  # For the adapter's first weights, which need not be secret.
    dtype = torch.float32 if arguments.float32 else torch.bfloat16
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype),
        peft.LoraConfig(task_type="CAUSAL_LM", r=arguments.rank, lora_alpha=2 * arguments.rank),
    )
    batch = arguments.batch_size
    microbatch = max(n for n in range(1, arguments.microbatch_size + 1) if batch % n == 0)
    steps = arguments.steps or arguments.epochs * math.ceil(len(examples) / batch)
    settings: dict[str, Any] = {
        "model": model,
        "train_dataset": examples,
        "eval_dataset": held_out,
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer),
        "args": transformers.TrainingArguments(
            output_dir=str(arguments.output),
            per_device_train_batch_size=microbatch,
            per_device_eval_batch_size=microbatch,
            gradient_accumulation_steps=batch // microbatch,
            max_steps=steps,
            learning_rate=arguments.learning_rate,
            bf16=not arguments.float32,
            use_cpu=not torch.cuda.is_available(),
            eval_on_start=True,
            eval_strategy="steps",
            eval_steps=math.ceil(steps / arguments.evaluations),
            save_strategy="no",
        ),
    }
    if arguments.no_privacy:
        trainer = transformers.Trainer(**settings)
    else:
        privacy = torch_bridge.dp.PrivacyArguments(
            max_grad_norm=arguments.max_grad_norm,
            target_epsilon=arguments.epsilon,
            target_delta=arguments.delta,
            seed=arguments.seed,
        )
        trainer = torch_bridge.dp.PrivateTrainer(**settings, privacy=privacy)
    trainer.add_callback(Recorder(arguments, len(examples)))
    trainer.train()
    trainer.save_model(str(arguments.output / "adapter"))


class Recorder(transformers.TrainerCallback):
    """Writes each evaluation's loss and epsilon to the run's `Record`."""

    def __init__(self, arguments: argparse.Namespace, examples: int) -> None:
        self._arguments, self._facts = arguments, {"examples": examples}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        noise = getattr(parts["optimizer"], "noise_multiplier", None)
        self._record = Record(self._arguments, "loss", noise_multiplier=noise, **self._facts)

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        metrics = parts["metrics"]
        self._record.add(state.global_step, metrics.get("epsilon"), metrics["eval_loss"])


if __name__ == "__main__":
    main()
