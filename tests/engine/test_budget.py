"""Noise is never used twice, and budget is never lost without a warning."""

import concurrent.futures
import copy
import multiprocessing
import pickle

import pytest
import torch
from torch.utils import data

import torch_bridge
from tests.engine.runs import Run, examples, no_gradient, saved

opacus = pytest.importorskip("opacus")  # Not on every GPU machine.


def noise_of(engine):
    run = Run()
    run.engine = engine
    run.make_private_again()
    return run.train(1, no_gradient)[0][1]


def spent(run):
    return sum(count for _, _, count in run.engine.accountant.history)


@pytest.mark.parametrize("secure_mode", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_an_unseeded_engine_draw_their_own_noise(duplicate, secure_mode):
    engine = torch_bridge.dp.PrivacyEngine(accountant="rdp", secure_mode=secure_mode)
    noises = torch.tensor([noise_of(x) for x in (duplicate(engine), duplicate(engine), engine)])
    assert (torch.corrcoef(noises) - torch.eye(3)).abs().max() < 0.6


def test_the_pickle_of_an_unseeded_engine_holds_no_secret():
    assert len({pickle.dumps(torch_bridge.dp.PrivacyEngine()) for _ in range(2)}) == 1


def test_a_copy_of_a_seeded_engine_keeps_the_seed():
    engine = torch_bridge.dp.PrivacyEngine(accountant="rdp", seed=2**120)
    assert noise_of(copy.deepcopy(engine)) == noise_of(engine)


def train_in_child(engine):
    torch.set_num_threads(1)  # The parent's pool of threads does not survive a fork.
    return noise_of(engine), engine.state_dict()


def in_a_process(engine, context):
    here, there = context.Pipe()
    (child := context.Process(target=lambda: there.send(train_in_child(engine)))).start()
    there.close()
    result = here.recv()
    child.join()
    return result


def in_a_pool(engine, context):
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(train_in_child, engine).result()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("method", "train"),
    [
        ("fork", in_a_process),
        ("fork", in_a_pool),
        pytest.param("spawn", in_a_pool, marks=pytest.mark.slow),
    ],
)
def test_child_processes_have_their_own_noise_and_the_parent_asks_for_their_budgets(method, train):
    if method == "fork" and torch.cuda.is_initialized():
        pytest.skip("autograd refuses to run in a fork of a process that has used a GPU")
    engine, context = torch_bridge.dp.PrivacyEngine(), multiprocessing.get_context(method)
    noises, states = zip(*(train(engine, context) for _ in range(2)), strict=True)
    assert noises[0] != noises[1]
    for state in reversed(states):
        for ask in (engine.get_epsilon, engine.report, lambda _: engine.state_dict()):
            with pytest.raises(RuntimeError, match="a child process has trained with a copy"):
                ask(1e-5)
        engine.load_state_dict(state)
    assert noise_of(engine) not in noises
    assert engine.report(1e-5).history == ((1.0, 0.25, 3),)


@pytest.mark.parametrize("seeds", [(None, None), (1, 2)])
def test_independent_runs_add_up_however_often_they_are_loaded(seeds):
    first, second = map(Run, seeds)
    first.train(2)
    early = first.engine.state_dict()
    first.train(3), second.train(4)
    for state in (early, first.engine.state_dict(), early, second.engine.state_dict()):
        second.engine.load_state_dict(state)
    assert second.engine.accountant.history == [(1.0, 0.25, 9)]
    first.engine.load_state_dict(second.engine.state_dict())
    assert spent(first) == 9


def test_two_continuations_of_one_checkpoint_share_only_its_steps():
    runs = [Run(None) for _ in range(3)]
    runs[0].train(2)
    for run, steps in zip(runs[1:], (3, 4), strict=True):
        run.optimizer.load_state_dict(runs[0].optimizer.state_dict())
        run.train(steps)
    runs[0].train(1)
    for run in runs[1:] * 2:
        runs[0].engine.load_checkpoint(path=saved(run), **runs[0].parts())
    assert spent(runs[0]) == 2 + 3 + 4 + 1


def test_an_accountant_loaded_by_hand_is_not_counted_twice():
    first, second = Run(None), Run(None)
    first.train(3)
    second.engine.accountant.load_state_dict(first.engine.accountant.state_dict())
    second.train(1)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert spent(second) == 4


def test_a_state_that_names_no_run_is_not_taken_for_this_run():
    first, second = Run(None), Run(None)
    first.train(3), second.train(2)
    del (state := first.engine.state_dict())["jaxattn"]["runs"]
    second.engine.load_state_dict(state), second.engine.load_state_dict(state)
    assert spent(second) == 5


def test_steps_after_a_reset_are_not_taken_for_those_before_it():
    run = Run()
    run.train(3)
    before = run.engine.state_dict()
    run.engine.accountant.history = []
    run.train(2)
    assert "3 steps from before the accountant was reset" in run.engine.report(1e-5).not_covered
    run.engine.load_state_dict(before)
    assert spent(run) == 5


def test_a_second_engine_on_a_trained_model_warns_unless_it_is_given_the_budget():
    (first := Run()).train(2)
    second = Run(model=torch.nn.Sequential(first.model))
    with pytest.warns(UserWarning, match="another engine has trained this model"):
        second.train(1)
    third = Run(None, model=first.model)
    for earlier in (first, second):
        third.engine.load_state_dict(earlier.engine.state_dict())
    third.train(1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_distributed_checkpoint_loaded_before_make_private_warns(tmp_path, momentum):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(*parts):
        names = "model_state_dict", "optim_state_dict"
        return dict(zip(names, get_state_dict(*parts), strict=True))

    first, second = (Run(sgd={"lr": 1, "momentum": momentum}) for _ in range(2))
    first.train(3)
    first.optimizer.zero_grad()
    dcp.save(state_of(first.model, first.optimizer), checkpoint_id=tmp_path)
    plain = torch.optim.SGD(second.model.parameters(), lr=1, momentum=momentum)
    dcp.load(state := state_of(second.model, plain), checkpoint_id=tmp_path)
    set_state_dict(second.model, plain, **state)
    second.make_private_again(optimizer=plain)
    with pytest.warns(
        UserWarning, match="epsilon counts from zero.* load the checkpoint after make_private"
    ):
        second.train(1)


@pytest.mark.parametrize("least", [1, 2])
@pytest.mark.parametrize("rate", [1 / 20, 1 / 2])  # At the second, a pass has two batches.
def test_skipping_small_batches_warns_and_stays_in_the_report(least, rate):
    def new_run():
        return Run(loader=data.DataLoader(examples(round(1 / rate)), 1), verify=False)

    def train():
        for _ in range(12):
            for batch in run.loader:
                if len(batch["x"]) >= least:
                    run.step(batch)

    run = new_run()
    with pytest.warns(UserWarning, match="skipped a batch") as caught:
        train()
    assert len(caught) == 1
    (resumed := new_run()).engine.load_state_dict(run.engine.state_dict())
    assert "skipped batches" in " ".join(resumed.engine.report(1e-5).not_covered)


def test_peeking_leaving_early_and_fast_forwarding_are_no_skips():
    run = Run(loader=data.DataLoader(examples(), 5), verify=False)
    for _ in range(10):
        next(iter(run.loader))
        for number, batch in enumerate(run.loader):
            if number == 6:
                break
            if number >= 2:
                run.step(batch)
    assert "skipped" not in str(run.engine.report(1e-5))


def test_a_delta_above_one_over_the_size_warns():
    def new_run(delta):
        loader = data.DataLoader(range(1200), 100)
        return Run(loader=loader, target_epsilon=3, target_delta=delta, steps=10)

    with pytest.warns(UserWarning, match=r"target_delta is 0.05, which is more than 1 / 1,200"):
        run = new_run(0.05)
    assert "a delta this large" in " ".join(run.engine.report(0.05).not_covered)
    assert "a delta this large" not in " ".join(new_run(1 / 1200).engine.report(1e-5).not_covered)


def test_band_mf_under_a_noise_scheduler_warns():
    run = Run(noise=torch_bridge.dp.BandMF(2, coefficients=[2, 1]))
    scheduler = opacus.schedulers.ExponentialNoise(run.optimizer, gamma=0.9)
    run.train(3)
    scheduler.step()
    with pytest.warns(UserWarning, match="noise multiplier has changed under BandMF"):
        run.train(1)


def test_a_pass_for_evaluation_within_an_epoch_is_no_skip():
    run = Run(loader=data.DataLoader(examples(), 4), verify=False)
    for _ in range(8):
        for number, batch in enumerate(run.loader):
            run.step(batch)
            if number == 4:
                list(run.loader)
    assert "skipped" not in str(run.engine.report(1e-5))


def test_a_second_stage_with_the_same_seed_adds_up_and_is_reported():
    (first := Run()).train(2)
    first.model.requires_grad_(False)
    second = Run(model=torch.nn.Sequential(first.model, torch.nn.Linear(3, 3)))
    with pytest.warns(UserWarning, match="another engine has trained .* repeats the first one's"):
        second.train(2)
    second.engine.load_state_dict(first.engine.state_dict())
    report = second.engine.report(1e-5)
    assert report.steps == 4
    assert "shared a seed" in " ".join(report.not_covered)


def test_a_run_that_has_diverged_counts_once_however_often_it_is_loaded():
    first, second = Run(), Run()
    first.train(4), second.train(2)
    second.optimizer.noise_multiplier = 2.0
    second.train(1)
    for _ in range(3):
        second.engine.load_state_dict(first.engine.state_dict())
    assert spent(second) == 2 + 2 + 1


def test_a_budget_that_is_carried_over_by_hand_counts_as_given():
    (first := Run(None)).train(2)
    second = Run(None, model=first.model)
    second.engine.accountant.load_state_dict(first.engine.accountant.state_dict())
    second.train(1)
    assert spent(second) == 3


def test_the_report_remembers_how_loaded_steps_were_drawn():
    (first := Run()).train(1)
    (second := Run(None, secure=True)).train(1)
    assert second.engine.report(1e-5).secure_mode
    second.engine.load_state_dict(first.engine.state_dict())
    report = second.engine.report(1e-5)
    assert not report.secure_mode
    assert "seed" in " ".join(report.not_covered)


def test_a_collator_that_needs_several_examples_is_not_passed_in_silence():
    def with_negatives(rows):
        batch = data.default_collate(rows)
        others = [torch.stack([y["x"] for y in rows if y is not x]).mean(0) for x in rows]
        return batch | {"x": batch["x"] - torch.stack(others)}

    run = Run(loader=data.DataLoader(examples(), 10, collate_fn=with_negatives))
    with pytest.warns(UserWarning, match="does not make one row of one example"):
        run.train(1)
