"""The CUDA kernels skip the tiles that a mask or segment ids hide, and mask the rest."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxattn._backends.cuda import emulator, split_k
from jaxattn._testing import cases
from jaxattn._testing.cases import Case
from tests.support import assert_conforms

BASE = Case(batch=(), queries=512, keys=512, heads=1, key_heads=1, dim=16, dtype="bfloat16")
POSITIONS = np.arange(512, dtype=np.int32)


def arguments_of(**changes):
    return dataclasses.replace(BASE, **changes).arguments()


def segments(query_ids, key_ids=None):
    key_ids = query_ids if key_ids is None else key_ids
    return {"query_segment_ids": np.int32(query_ids), "key_segment_ids": np.int32(key_ids)}


def blocks(shape, seed=0):
    """A mask in which each block of 128 by 128 is hidden, visible or random."""
    random = np.random.default_rng(seed)
    *heads, queries, keys = shape
    shares = random.choice([0, 0, 0.5, 1], (*heads, -(-queries // 128), -(-keys // 128)))
    return random.random(shape) < shares.repeat(128, -1).repeat(128, -2)[..., :queries, :keys]


DOCUMENTS = POSITIONS // 128
HIDDEN = {  # With the share of the scores that is left.
    "segments": (segments(DOCUMENTS), 1 / 4),
    "block-diagonal mask": ({"mask": DOCUMENTS[:, None] == DOCUMENTS[None]}, 1 / 4),
    "padding": ({"mask": POSITIONS[None] >= 256}, 1 / 2),
    "everything": ({"mask": np.zeros((512, 512), bool)}, 0),
}


@pytest.mark.parametrize(("options", "share"), HIDDEN.values(), ids=HIDDEN)
def test_hidden_tiles_cost_no_products(on_cpu, options, share):
    emulator.take_counters()
    assert_conforms(arguments_of() | options, "cuda_emulator")
    counters = emulator.take_counters()
    assert counters.matrix_instructions == share * 7 * 512 * 512 * 16 // (16 * 8 * 16)
    assert counters.bank_conflicts == 0


def test_a_tile_that_hides_nothing_reads_its_mask_once_in_each_pass(on_cpu):
    def bytes_read(mask):
        emulator.take_counters()
        jax.block_until_ready(cases.run(arguments_of() | {"mask": mask}, "cuda_emulator"))
        return emulator.take_counters().bytes_read

    whole, holed = np.ones((512, 512), bool), POSITIONS[:, None] % 16 != POSITIONS[None] % 16
    assert bytes_read(holed) - bytes_read(whole) == 2 * whole.size


@pytest.mark.parametrize(("queries", "keys"), [(40, 4500), (4501, 40), (2304, 2304)])
def test_long_packed_rows(cuda, queries, keys):
    """More tiles than one scan takes. The documents end within tiles, and some match nothing."""
    ends = np.sort(np.random.default_rng(0).integers(0, max(queries, keys), 30))
    query_ids, key_ids = (
        np.searchsorted(ends, np.arange(n) + (max(queries, keys) - n) // 2) - 9
        for n in (queries, keys)
    )
    options = segments(query_ids, key_ids) | {"is_causal": queries == keys}
    assert_conforms(arguments_of(queries=queries, keys=keys) | options, cuda)


@pytest.mark.parametrize("shape", [(2, 300, 400), (1, 301, 403), (1, 2200, 48), (1, 48, 2200)])
@pytest.mark.parametrize("splits", [(1, 1), (2, 1)], ids=["whole", "split-K"])
def test_sparse_masks(monkeypatch, fresh, cuda, shape, splits):
    """Mask rows are 16-byte aligned or not, and each grouped head may have its own mask."""
    monkeypatch.setattr(split_k, "backward_splits", lambda *_: split_k.Splits(*splits))
    heads, queries, keys = shape
    assert_conforms(
        arguments_of(queries=queries, keys=keys, heads=heads) | {"mask": blocks(shape)}, cuda
    )


def test_the_widest_rows_leave_room_for_a_bias(cuda):
    """With 99 KB of shared memory, the forward pass then has only two warps."""
    changes = {"queries": 40, "keys": 48, "dim": 256, "dtype": "float32", "bias": "ts"}
    assert_conforms(arguments_of(**changes, options={"precision": None}), cuda)


@pytest.mark.parametrize("bias_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("bias", "keys"), [("hts", 272), ("s", 272), ("ts", 269), ("ht", 272)])
def test_a_bias_beside_skipped_tiles(cuda, bias, keys, bias_dtype):
    arguments = arguments_of(queries=260, keys=keys, heads=2, bias=bias, bias_dtype=bias_dtype)
    options = segments(np.arange(260) // 200, np.arange(keys) // 128 % 2)
    emulator.take_counters()
    assert_conforms(arguments | options | {"mask": blocks((260, keys), seed=1)}, cuda)
    assert emulator.take_counters().bank_conflicts == 0
