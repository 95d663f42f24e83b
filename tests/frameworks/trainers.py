"""Tiny private trainers, and the update that a loop over single examples would make."""

import copy

import peft
import torch
import torch.nn.functional as F
import transformers

from torch_bridge import dp

TOKENIZER = transformers.ByT5Tokenizer()
CLIP_NORM = 0.9


def examples(count=22):
    """The first token tells which example a row is. The lengths differ."""
    generator = torch.Generator().manual_seed(1)
    rows = [
        [3 + i, *torch.randint(3, 60, (3 + i % 5,), generator=generator).tolist()]
        for i in range(count)
    ]
    return [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in rows]


def llama(lora=False, dropout=0.0):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(TOKENIZER),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=dropout,
        initializer_range=0.1,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(model, adapter) if lora else model


class Batches(transformers.TrainerCallback):
    """Records the examples of each step, and how many each accumulation step had."""

    def __init__(self):
        self.parts = []

    def on_step_begin(self, args, state, control, **parts):
        self.parts.append([])

    def watch(self, trainer):
        step = trainer.training_step

        def watched(model, inputs, *rest):
            self.parts[-1].append((inputs["input_ids"].flatten(1)[:, 0] - 3).tolist())
            return step(model, inputs, *rest)

        trainer.training_step, trainer.batches = watched, self
        trainer.add_callback(self)
        return trainer

    def ids(self):
        return [sorted(i for part in step for i in part) for step in self.parts]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.5,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(str(folder), **settings | changes)


def privacy(**changes):
    settings = {"max_grad_norm": CLIP_NORM, "target_delta": 1e-3, "seed": 7, "accountant": "rdp"}
    noise = {} if "target_epsilon" in changes else {"noise_multiplier": 1.0}
    return dp.PrivacyArguments(**settings | {"verify": False} | noise | changes)


def trainer(folder, kind=None, model=None, private=None, parts=None, **changes):
    """`changes` are for TrainingArguments, `private` for PrivacyArguments."""
    defaults = {
        "model": llama() if model is None else model,
        "args": arguments(folder, **changes),
        "train_dataset": examples(),
        "data_collator": transformers.DataCollatorForSeq2Seq(TOKENIZER),
        "privacy": privacy(**private or {}),
    }
    return Batches().watch((kind or dp.PrivateTrainer)(**defaults | (parts or {})))


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def mean_token_loss(logits, labels, smoothing=0.0):
    return F.cross_entropy(logits[0, :-1], labels[0, 1:], label_smoothing=smoothing)


def weights_by_loop(model, steps, loss=mean_token_loss, divisor=4, group=lambda i: i):
    """SGD without noise, on each example's clipped gradient, without padding, in float64."""
    model, data = copy.deepcopy(model).double(), examples()
    parameters = [p for p in model.parameters() if p.requires_grad]
    for ids in steps:
        total = torch.zeros_like(weights(model))
        for key in {group(i) for i in ids}:
            rows = [
                {n: torch.tensor([x]) for n, x in data[i].items()} for i in ids if group(i) == key
            ]
            mean = sum(loss(model(x["input_ids"]).logits, x["labels"]) for x in rows) / len(rows)
            gradient = torch.cat([x.flatten() for x in torch.autograd.grad(mean, parameters)])
            total += gradient * min(1, CLIP_NORM / gradient.norm())
        torch.nn.utils.vector_to_parameters(weights(model) - 0.5 * total / divisor, parameters)
    return weights(model).float()


def assert_matches_loop(trained, first_model, share=1e-4, **options):
    """Checks the weights against the loop's, to within `share` of the norm of their change."""
    expected = weights_by_loop(first_model, trained.batches.ids(), **options)
    change = (expected - weights(first_model)).norm()
    assert change > 0
    assert (weights(trained.model) - expected).norm() <= share * change
