"""Random programs through the public functions, against a plain loop."""

import collections

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from tests.per_sample.support import assert_clipped_like, norms_of
from tests.proofs import programs
from tests.proofs.trials import assert_close, assert_isolated, by_our_routes, by_plain_loop
from torch_bridge import clipped_grad_sum, per_sample_grads

PARTS = 8
SHARE = 1e-9


def runs_plainly(model, batch):
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}

    def runs(program):
        try:
            grads = by_plain_loop(program, model, batch).grads
        except Exception:
            grads = None
        if not all(map(torch.equal, model.parameters(), weights.values())):
            for name, p in model.named_parameters():
                p.data = weights[name].clone()
            return False
        return grads is not None and all(x.abs().max() < 1e3 for x in grads.values())

    return runs


@pytest.mark.filterwarnings("ignore", "error:There is a performance drop")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.sampled(2)
def test_a_random_program_equals_the_loop_and_keeps_the_examples_apart(part, seed, exhaustive):
    routes = collections.Counter()

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=300 if exhaustive else 25)
    @hypothesis.given(programs.statements, st.sampled_from([None, 1, 2]), st.integers(0, 9))
    def check(statements, microbatch_size, data_seed):
        torch.manual_seed(data_seed)
        model, batch = programs.Model(), programs.batch_of(programs.SIZE + data_seed % 2)
        program = programs.Program(statements, runs_plainly(model, batch))
        hypothesis.note(repr(program))
        expected = by_plain_loop(program.uncheckpointed, model, batch).grads

        arguments = (lambda *x: program(*x)[0]), model, batch
        found = per_sample_grads(*arguments, microbatch_size=microbatch_size)
        for name, x in expected.items():
            assert_close(found[name], x, SHARE, name)
        bound = norms_of(expected).median().item() + 1e-3
        clipped = clipped_grad_sum(*arguments, max_grad_norm=bound, microbatch_size=microbatch_size)
        assert_clipped_like(clipped, expected, bound, SHARE)

        before = by_our_routes(program, model, batch)
        batch["x"][1], batch["i"][1] = torch.nan, batch["i"][1].flip(0)
        try:
            by_plain_loop(program, model, batch)
        except (RuntimeError, IndexError):  # The NaN takes a branch on which the program fails.
            pass
        else:
            assert_isolated(before, by_our_routes(program, model, batch), 1, SHARE)
        routes["loop" if before.why_loop else "vectorised"] += 1

    check()
    assert routes["vectorised"] > routes["loop"]  # Or these would say little about vmap.
