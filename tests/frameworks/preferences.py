"""Tiny private trainers on pairs, and the update that a loop over TRL's own loss would make."""

import copy

import accelerate
import datasets
import peft
import torch
import transformers
import trl

from tests.frameworks import trainers
from tests.frameworks.trainers import TOKENIZER, llama, weights
from torch_bridge import dp


class PrivateDPO(dp.PrivateTrainerMixin, trl.DPOTrainer):
    pass


class PrivateReward(dp.PrivateTrainerMixin, trl.RewardTrainer):
    pass


def pairs(count=12, **columns):
    """The first token tells which pair a row is. Either text may be the longer one."""
    rows = [
        {
            "prompt": chr(i) * (1 + i % 3),
            "chosen": "yes, gladly"[: 2 + i % 5],
            "rejected": "no, never"[: 1 + 3 * i % 7],
        }
        for i in range(count)
    ]
    extra = [{name: column(i) for name, column in columns.items()} for i in range(count)]
    return datasets.Dataset.from_list([x | y for x, y in zip(rows, extra, strict=True)])


def moved(model):
    """A reference that equals the model would make every log-ratio zero, and hide most options."""
    generator, model = torch.Generator().manual_seed(2), copy.deepcopy(model)
    for p in model.parameters():
        p.data += 0.05 * torch.randn(p.shape, generator=generator)
    return model


def with_reference():
    return {"model": llama(), "ref_model": moved(llama())}


def adapted(**options):
    return lambda: {"model": llama(), "peft_config": peft.LoraConfig(**options)}


def scorer():
    config = llama().config
    config.num_labels = 1
    return {"model": transformers.LlamaForSequenceClassification(config)}


def _parts(folder, kind, models, changes):
    config = trl.DPOConfig if issubclass(kind, trl.DPOTrainer) else trl.RewardConfig
    settings = {"bf16": False, "activation_checkpointing": False, "max_steps": 2} | changes
    args = trainers.arguments(folder, config, **settings)
    return {"args": args, "train_dataset": pairs(), "processing_class": TOKENIZER} | models()


def trainer(folder, kind=PrivateDPO, models=with_reference, private=None, **changes):
    """`models()` gives the trainer's arguments, `changes` its config, `private` its privacy."""
    private = {"noise_multiplier": 0.0} | (private or {})
    run = kind(**_parts(folder, kind, models, changes), privacy=trainers.privacy(**private))
    return trainers.Batches().watch(run)


def stock(folder, kind=PrivateDPO, models=with_reference, **changes):
    base = kind.__mro__[kind.__mro__.index(dp.PrivateTrainerMixin) + 1]
    return base(**_parts(folder, kind, models, changes))


def gradient(ordinary, number):
    """The gradient of the ordinary trainer's loss, on this pair collated alone."""
    model = ordinary.model.train()
    loss = ordinary.compute_loss(model, ordinary.data_collator([ordinary.train_dataset[number]]))
    trained = [p for p in model.parameters() if p.requires_grad]
    grads = torch.autograd.grad(loss, trained, materialize_grads=True)
    return torch.cat([x.flatten() for x in grads])


def assert_matches_loop(
    folder, kind=PrivateDPO, models=with_reference, private=None, share=1e-4, **changes
):
    """Trains, and compares each parameter's change with that of SGD on the clipped gradients."""
    eager = {"bf16": False, "torch_compile_backend": None}
    ordinary = stock(folder, kind, models, **changes | eager)
    trained = [p for p in ordinary.model.parameters() if p.requires_grad]
    # It clips some pairs and not others, so a loss that is off by a factor would show.
    bound = torch.stack([gradient(ordinary, i).norm() for i in range(5)]).median().item()
    first, rate = weights(ordinary.model), 0.3 / bound
    accelerate.state.AcceleratorState._reset_state()  # It keeps the first precision.
    private = {"max_grad_norm": bound} | (private or {})
    (run := trainer(folder, kind, models, private, learning_rate=rate, **changes)).train()
    for ids in run.batches.ids():
        grads = [gradient(ordinary, i) for i in ids]
        total = sum(x * min(1, bound / x.norm()) for x in grads)
        torch.nn.utils.vector_to_parameters(weights(ordinary.model) - rate * total / 4, trained)
        ordinary.state.global_step += 1
        for callback in ordinary.callback_handler.callbacks:
            if isinstance(callback, trl.SyncRefModelCallback):
                callback.on_step_end(ordinary.args, ordinary.state, None, model=ordinary.model)
    expected, sizes = weights(ordinary.model), [p.numel() for p in trained]
    changes, errors = (expected - first).split(sizes), (weights(run.model) - expected).split(sizes)
    assert (floor := (expected - first).norm() / 100) > 0
    for change, error in zip(changes, errors, strict=True):
        assert error.norm() <= share * (change.norm() + floor) + 1e-6
    return run
