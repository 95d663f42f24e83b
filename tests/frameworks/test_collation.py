"""The engine refuses a loader through which one example changes the others' gradients."""

import contextlib
import itertools
import random

import accelerate
import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils import data

from tests.engine.runs import Run, flat, in_parts
from tests.frameworks import loops, tasks
from tests.frameworks.tasks import TASKS

LENGTHS = [4, 5, 7, 5, 9, 4, 6, 8, 11, 3, 10, 7, 6, 30, 5, 9]
PADDING, MIXING = "when collate_fn pads it", "as under mixup"

pytestmark = pytest.mark.filterwarnings("ignore:the model keeps its own attention")


def loss(model, batch):
    return model(**batch).loss


def new_run(name, collator=None, size=16, model=None, lengths=LENGTHS, loader=None, **options):
    task = TASKS[name]
    collator = collator or task.make_collator()
    loader = data.DataLoader(task.examples(lengths), size, collate_fn=collator, **loader or {})
    run = Run(model=model or task.model(), loader=loader, sgd={"lr": 0.01}, **options)
    run.optimizer._accumulator._first_batch._is_due = False  # It would take most of the time.
    return run


def train(run, steps=1, loss_fn=loss, change=lambda batch: batch, loader=None):
    batches = itertools.chain.from_iterable(itertools.repeat(loader or run.loader))
    for batch in itertools.islice(batches, steps):
        run.step(change(batch), loss_fn)


@contextlib.contextmanager
def refused(run, words):
    before = run.weights()
    with pytest.raises(RuntimeError, match=words):
        yield
    assert run.engine.get_epsilon(1e-5) == 0
    assert torch.equal(run.weights(), before)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", TASKS)
def test_one_long_example_moves_the_sum_by_the_clip_norm_or_the_run_is_refused(name):
    def moved(**options):
        sums = []
        for lengths in ([4] * 12, [4] * 12 + [30]):
            budget = {"noise_multiplier": 0.0, "max_grad_norm": 0.01, "loss_reduction": "sum"}
            train(run := new_run(name, lengths=lengths, **budget | options))
            sums.append(flat(p.grad for p in run.model.parameters()))
        return (sums[1] - sums[0]).norm() / 0.01

    if TASKS[name].is_masked:
        assert moved() <= 1.001
    else:
        assert moved(verify=False) > 1.001
        with refused(run := new_run(name), PADDING):
            train(run)


def test_the_check_is_repeated_when_a_batch_is_the_longest_so_far_and_not_otherwise():
    def counted(model, batch):
        calls[-1] += 1
        return loss(model, batch)

    # Longrope switches at the one long example, which the first batch lacks.
    run, calls, longest = new_run("longrope", size=4, lengths=[*LENGTHS[:13] * 3, 30]), [], 0
    for batch in itertools.chain.from_iterable(itertools.repeat(run.loader)):
        count, length = batch["input_ids"].shape
        if length == 30:
            break
        calls.append(0)
        run.step(batch, counted)
        if count > 1:
            assert (calls[-1] > 1) == (length > longest)
            longest = max(longest, length)
    assert 1 in calls
    with pytest.raises(RuntimeError, match=PADDING):
        run.step(batch, loss)
    assert run.engine.accountant.history == [(1, 1 / 10, len(calls))]


def as_tuple(batch):
    return tuple(batch[name] for name in sorted(batch))


def renamed(batch):
    return {"inputs": {name.upper(): x.clone() for name, x in batch.items()}, "epoch": 3}


def with_own_mask(batch):
    return {**batch, "attention_mask": (batch["input_ids"] > 0).float() * 2}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["causal", "question answering"])
@pytest.mark.parametrize("form", ["tuple", "renamed", "cast", "recomputed", "in place"])
def test_a_loop_may_change_the_batch_on_its_way(name, form):
    names = sorted(TASKS[name].make_collator()(TASKS[name].examples([3])))
    change, undo = {
        "tuple": (as_tuple, lambda x: dict(zip(names, x, strict=True))),
        "renamed": (renamed, lambda x: {n.lower(): y for n, y in x["inputs"].items()}),
        "cast": (
            lambda x: {n: y.short() for n, y in x.items()},
            lambda x: {n: y.long() for n, y in x.items()},
        ),
        "recomputed": (with_own_mask, lambda x: x | {"attention_mask": x["attention_mask"] > 0}),
        "in place": (lambda x: x.to("cpu"), dict),
    }[form]
    run = new_run(name)
    with contextlib.nullcontext() if name == "causal" else refused(run, PADDING):
        train(run, 1, lambda model, batch: loss(model, undo(batch)), change)
        assert run.engine.get_epsilon(1e-5) > 0


def test_a_loop_may_mend_the_labels_that_the_collator_padded():
    def mended(batch):
        batch["labels"][batch["attention_mask"] == 0] = -100
        return batch

    train(run := new_run("text, with pad labels"), change=mended)
    assert run.engine.get_epsilon(1e-5) > 0


def test_a_check_that_had_to_be_skipped_says_so_once():
    def shifted(batch):
        return {name: x[:, 1:] for name, x in batch.items()}

    with pytest.warns(UserWarning, match="reshaped or recomputed on its way") as caught:
        train(run := new_run("causal", size=4), 8, change=shifted)
    assert len(caught) == 1
    assert run.engine.accountant.history == [(1, 1 / 4, 8)]


def test_padding_in_the_loop_gets_a_warning():
    collate = tasks.text_collator("right", False)
    run = new_run("text, with pad labels", data.default_collate, size=6)
    with pytest.warns(UserWarning, match="padded or transposed after collate_fn"):
        train(run, 9, change=lambda x: collate([{"text": text} for text in x["text"]]))


def test_a_sequence_first_collator_gets_a_warning_though_its_first_batch_is_the_longest():
    rows = [torch.randn(2 + i % 7, 6) for i in range(32)]
    run = Run(loader=data.DataLoader(rows, 8, collate_fn=torch.nn.utils.rnn.pad_sequence))
    lengths = itertools.count(8, -1)

    def transposed(x):
        return F.pad(x.transpose(0, 1), (0, 0, 0, next(lengths) - len(x)))

    with pytest.warns(UserWarning, match="puts the sequence first"):
        train(run, 2, lambda model, x: model(x).square().mean(), transposed)


@pytest.mark.filterwarnings("ignore:clipped_grad_sum runs one example at a time")
def test_examples_of_their_own_shapes_in_a_list_are_not_padded():
    def collate(rows):
        return {"points": rows, "y": torch.zeros(len(rows))}

    rows = [torch.randn(20 + i, 1 + i % 7, 6) for i in range(32)]
    run = Run(loader=data.DataLoader(rows, 4, collate_fn=collate))
    train(run, 8, lambda model, x: model(x["points"][0]).square().mean())
    assert run.engine.accountant.history == [(1, 1 / 8, 8)]


def test_a_data_set_that_pads_its_batches():
    collate, task = tasks.text_collator("right", False), TASKS["text, with pad labels"]
    rows = datasets.Dataset.from_list(task.examples(LENGTHS))
    rows.set_transform(lambda x: collate([{"text": text} for text in x["text"]]))
    with refused(run := Run(model=task.model(), loader=data.DataLoader(rows, 16)), PADDING):
        train(run)


@pytest.mark.parametrize("name", ["causal", "question answering"])
def test_a_collator_that_sorts(name):
    def sorting(rows):
        return collate(sorted(rows, key=lambda x: -len(x["input_ids"])))

    collate = TASKS[name].make_collator()
    run = new_run(name, sorting)
    with contextlib.nullcontext() if name == "causal" else refused(run, PADDING):
        train(run)
        assert run.engine.get_epsilon(1e-5) > 0


def masked_lm(**options):
    torch.manual_seed(0)
    model = tasks.encoder("MaskedLM", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)
    collator = transformers.DataCollatorForLanguageModeling(
        tasks.tokenizer(options.pop("side", "right")), mlm_probability=0.4, **options
    )
    return {"collator": collator, "model": model}


@pytest.mark.parametrize("options", [{}, {"seed": 3}])
def test_random_masks_and_dropout_pass_and_the_run_is_as_it_was(options):
    def result(verify):
        random.seed(0), np.random.seed(0)
        train(run := new_run("causal", size=8, verify=verify, **masked_lm(**options)), 3)
        return run.weights().tolist(), torch.rand(1).item(), random.random(), np.random.rand()

    assert result(True) == result(False)


def test_random_masks_do_not_hide_padding_on_the_left():
    with refused(run := new_run("causal", **masked_lm(side="left")), PADDING):
        train(run)


def test_noise_that_is_shaped_like_the_input_is_no_fault():
    def noisy(module, inputs, output):
        return output + torch.randn_like(output) if module.training else output

    (model := TASKS["classification"].model()).bert.embeddings.register_forward_hook(noisy)
    train(run := new_run("classification", model=model))
    assert run.engine.get_epsilon(1e-5) > 0
    assert model.bert.embeddings.training


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["tagging", "question answering"])
def test_sixteen_bits_neither_cause_nor_hide_a_refusal(name, dtype):
    run = new_run(name)
    expected = contextlib.nullcontext() if TASKS[name].is_masked else refused(run, PADDING)
    with expected, torch.autocast("cpu", dtype):
        train(run)
        assert run.engine.get_epsilon(1e-5) > 0


def vector_run(change, **options):
    def collate(rows):
        x, y = data.default_collate(rows)
        return change(x, F.one_hot(y, 3).float())

    rows = [(torch.randn(6), i % 3) for i in range(16)]
    return Run(loader=data.DataLoader(rows, 8, collate_fn=collate), **options)


def soft_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def mixup(x, y):
    share, partner = np.random.beta(0.4, 0.4), torch.randperm(len(x))
    return [share * z + (1 - share) * z[partner] for z in (x, y)]


def cutmix(x, y):
    if random.random() < 0.5:
        return x, y
    patch = torch.rand(6) < 0.5
    return x.where(patch, x.flip(0)), y.lerp(y.flip(0), 1 - patch.float().mean())


@pytest.mark.parametrize(
    "change",
    [mixup, cutmix, lambda x, y: (x - x.mean(0), y), lambda x, y: (x + 0.2 * x.roll(1, 0), y)],
)
def test_a_collator_that_mixes_examples(change):
    random.seed(0), np.random.seed(0)
    with refused(run := vector_run(change), MIXING):
        train(run, 1, soft_loss)


def jitter(x, y):
    """How many numbers it draws depends on the examples."""
    for row in x:
        torch.rand(int(20 * row.abs().sum()))
    return x + torch.randn_like(x), y


def shuffle(x, y):
    return x[order := torch.randperm(len(x))], y[order]


@pytest.mark.parametrize(
    "change",
    [
        jitter,
        shuffle,
        lambda x, y: (x * random.SystemRandom().random(), y),
        lambda x, y: (x, y, x.roll(1, 0)),  # The loss does not read the mixed field.
    ],
)
def test_a_collator_that_only_seems_to_mix_examples_is_accepted(change):
    train(run := vector_run(change), 4, soft_loss)
    assert run.engine.accountant.history == [(1, 1 / 2, 4)]


def test_examples_of_one_shape_under_the_default_collator_are_fetched_once():
    class Counted(data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            fetched.append(index)
            return torch.randn(6), torch.tensor(index % 3), index

    fetched, drawn = [], []
    run = Run(loader=data.DataLoader(data.Subset(Counted(), range(16)), 8))
    train(run, 4, soft_loss, lambda batch: drawn.extend(batch[2].tolist()) or batch)
    assert fetched == drawn


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:This process .* is multi-threaded")
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["causal", "question answering"])
@pytest.mark.parametrize("way", ["workers", "manager", "manager with workers", "accelerate"])
def test_every_way_to_load_a_batch(name, way):
    run = new_run(name, loader={"num_workers": int("workers" in way)})
    loader, steps = (in_parts(run, 6), 3) if "manager" in way else (run.loader, 1)
    if way == "accelerate":
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        loader, steps = accelerator.prepare(run.loader), 2
    with contextlib.nullcontext() if name == "causal" else refused(run, PADDING):
        train(run, steps, loader=loader)
        assert run.engine.accountant.history == [(1, 1, 1)]


def test_under_lightning():
    class Answering(loops.Manual):
        def configure_optimizers(self):
            self.loader = run.loader
            return run.optimizer

    run, module = new_run("question answering", size=8), Answering(loss)
    with refused(run, PADDING):
        loops.fit(module, 2)
