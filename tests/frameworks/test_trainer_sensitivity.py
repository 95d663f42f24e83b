"""One added example moves a trainer's clipped sum by at most the clip norm, whatever collates."""

import math

import datasets
import pytest
import torch
import transformers

from tests.frameworks import tasks, trainers
from tests.frameworks.tasks import TASKS
from torch_bridge import dp
from torch_bridge.dp._trainer.padding import padded_length

CLIP_NORM = 0.01  # Every example is clipped.
SHORT, LONG = [4, 5, 7, 5, 9, 4, 6, 8], 40


def one_step(folder, model, collator, examples, private=None, kind=dp.PrivateTrainer, **changes):
    """Returns the clipped sum of all the examples, and the batches that the loss was run on."""
    sums, stacks = [], []

    class Watched(kind):
        def training_step(self, model, inputs, *rest):
            stacks.append(inputs)
            return super().training_step(model, inputs, *rest)

    class Sums(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            sums.append(flat(model, [p.grad for p in model.parameters()]) * len(examples))

    sizes = {"per_device_train_batch_size": len(examples), "gradient_accumulation_steps": 1}
    args = trainers.arguments(folder, max_steps=1, remove_unused_columns=False, **sizes | changes)
    privacy = trainers.privacy(noise_multiplier=0.0, max_grad_norm=CLIP_NORM, **private or {})
    Watched(model, args, collator, examples, callbacks=[Sums()], privacy=privacy).train()
    return sums[0], stacks


def flat(model, grads):
    pairs = zip(model.parameters(), grads, strict=True)
    return torch.cat([(torch.zeros_like(p) if x is None else x).flatten() for p, x in pairs])


def sum_by_loop(model, collator, examples, loss=lambda model, row: model(**row).loss):
    total = 0
    for example in examples:
        value = loss(model, collator([dict(example)]))
        gradient = flat(model, torch.autograd.grad(value, model.parameters(), allow_unused=True))
        total += gradient * min(1, CLIP_NORM / gradient.norm())
    return total


def shapes_of(stacks):
    return sorted(tuple(x["input_ids"].shape) for x in stacks)


@pytest.mark.filterwarnings("ignore:the model keeps its own attention")
@pytest.mark.parametrize("name", TASKS)
def test_one_long_example_moves_the_sum_by_its_own_clipped_gradient(tmp_path, name):
    task = TASKS[name]
    collator, examples = task.make_collator(), task.examples([*SHORT, LONG])
    without, stacks = one_step(tmp_path, task.model(), collator, examples[:-1])
    with_it, _ = one_step(tmp_path, task.model(), collator, examples)
    assert (with_it - without).norm() == pytest.approx(CLIP_NORM, rel=1e-3)
    assert (with_it - sum_by_loop(task.model(), collator, examples)).norm() < 1e-3 * CLIP_NORM
    unpadded = sorted((SHORT.count(n), n) for n in set(SHORT))
    assert shapes_of(stacks) == ([(len(SHORT), task.length)] if task.length else unpadded)


def test_a_data_set_that_pads_what_it_is_asked_for_is_asked_for_one_example(tmp_path):
    def padded(columns):
        longest = max(map(len, columns["input_ids"]))
        rows = [x + [1] * (longest - len(x)) for x in columns["input_ids"]]
        return {"input_ids": rows, "labels": rows}

    def clipped_sum(lengths):
        rows = datasets.Dataset.from_dict({"input_ids": [list(range(2, 2 + n)) for n in lengths]})
        model, collator = TASKS["causal"].model(), transformers.default_data_collator
        return one_step(tmp_path, model, collator, rows.with_transform(padded))[0]

    moved = clipped_sum([*SHORT, 20]) - clipped_sum(SHORT)
    assert moved.norm() == pytest.approx(CLIP_NORM, rel=1e-3)


def test_a_collator_that_mixes_rows_has_nothing_to_mix(tmp_path):
    def rolled(rows):
        batch = tasks.causal()(rows)
        return {**batch, "labels": batch["labels"].roll(1, 0)}

    examples = TASKS["causal"].examples([6] * 4)
    found, _ = one_step(tmp_path, TASKS["causal"].model(), rolled, examples)
    expected = sum_by_loop(TASKS["causal"].model(), tasks.causal(), examples)
    assert (found - expected).norm() < 1e-3 * CLIP_NORM


@pytest.mark.parametrize("extra", ["none", "for each example", "for each token", "strings"])
def test_a_subclass_with_its_own_loss_and_fields(tmp_path, extra):
    """Without a further field, the loss averages over the padding too."""

    def collate(rows):
        batch = dict(tasks.causal()(rows))
        ids = batch["input_ids"]
        fields = {"for each example": ids[:, 0] / 9, "for each token": ids / 9, "strings": ["a"]}
        return batch | ({"weights": fields[extra]} if extra in fields else {})

    def loss(model, inputs):
        weights = inputs.pop("weights", None)
        outputs = model(**inputs)
        if extra == "for each token":
            return (outputs.logits[..., 0] * weights).sum()
        if extra == "for each example":
            return outputs.loss * weights.sum()
        return outputs.logits.square().mean() if extra == "none" else outputs.loss

    class Own(dp.PrivateTrainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs)

    task = TASKS["causal"]
    examples = task.examples([4, 6, 4])
    found, stacks = one_step(tmp_path, task.model(), collate, examples, kind=Own)
    assert (found - sum_by_loop(task.model(), collate, examples, loss)).norm() < 1e-3 * CLIP_NORM
    assert shapes_of(stacks) == ([(3, 16)] if extra == "for each example" else [(1, 6), (2, 4)])


@pytest.mark.filterwarnings("ignore:clipped_grad_sum runs one example at a time")
def test_rows_that_hold_lists_of_tensors_are_not_taken_for_fields(tmp_path):
    class Pooled(torch.nn.Linear):
        def forward(self, labels, images):
            return {"loss": (super().forward(images[0]).mean() - labels).square().sum()}

    def collate(rows):
        labels = torch.tensor([x["labels"] for x in rows])
        return {"labels": labels, "images": [x["image"] for x in rows]}

    def model():
        torch.manual_seed(0)
        return Pooled(4, 2)

    examples = [{"labels": float(i), "image": torch.randn(3, 4)} for i in range(3)]
    found, _ = one_step(tmp_path, model(), collate, examples)
    expected = sum_by_loop(model(), collate, examples, lambda model, row: model(**row)["loss"])
    assert (found - expected).norm() < 1e-3 * CLIP_NORM


def test_stacks_of_several_shapes_make_one_step_of_groups(tmp_path):
    task = TASKS["causal"]
    examples, collator = task.examples([5, 20, 6, 7, 30, 4]), task.make_collator()
    private = {"group_by": [0, 0, 0, 1, 2, 2]}
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    found, stacks = one_step(tmp_path, task.model(), collator, examples, private, **sizes)

    def mean_loss(model, rows):
        return sum(model(**collator([x])).loss for x in rows) / len(rows)

    groups = [{"rows": examples[i:j]} for i, j in [(0, 3), (3, 4), (4, 6)]]
    expected = sum_by_loop(task.model(), lambda x: x[0]["rows"], groups, mean_loss)
    assert (found / 2 - expected).norm() < 1e-3 * CLIP_NORM  # The divisor counts groups.
    assert {length for _, length in shapes_of(stacks)} == {16, 24, 32}


def test_tokens_are_counted_over_all_stacks(tmp_path):
    task = TASKS["causal"]
    parts = {"train_dataset": task.examples([5, 20, 6, 30]), "data_collator": task.make_collator()}
    private, counting = (
        {"log_training_loss": True},
        {"include_num_input_tokens_seen": "non_padding"},
    )
    run = trainers.trainer(tmp_path, None, task.model(), private, parts, max_steps=2, **counting)
    run.train()
    assert run.state.num_input_tokens_seen == 2 * 61
    assert (run.state.global_step, len(run.batches.parts)) == (2, 2)


@pytest.mark.parametrize(
    ("collator", "changes", "is_random"),
    [
        (transformers.DataCollatorWithFlattening(), {}, False),
        (tasks.causal(), {"neftune_noise_alpha": 5.0}, True),
    ],
)
def test_what_would_join_rows_or_scale_by_their_length(tmp_path, collator, changes, is_random):
    task = TASKS["causal"]
    examples = task.examples([5, 6, LONG])
    found, _ = one_step(tmp_path, task.model(), collator, examples, **changes)
    gap = (found - sum_by_loop(task.model(), tasks.causal(), examples)).norm() / CLIP_NORM
    assert gap > 0.01 if is_random else gap < 1e-3


def test_padding_wastes_less_than_a_quarter_of_an_instruction_data_set():
    """Such lengths are about log-normal. These are capped at 1,024, with medians from 32 to 512."""
    draws = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    for median in (32, 64, 128, 512):
        lengths = (math.log(median) + 0.8 * draws).exp().ceil().clamp(max=1024).long().tolist()
        padded = [padded_length(n, [1024]) for n in lengths]
        assert all(n <= m for n, m in zip(lengths, padded, strict=True))
        assert sum(lengths) > 0.75 * sum(padded)
        assert len(set(padded)) <= 13
