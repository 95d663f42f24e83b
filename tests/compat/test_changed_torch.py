"""A release of torch that changes a private name costs speed or gives an error that names it."""

import json

import torch.utils.checkpoint

from tests.support import run_python

FUNCTORCH = "torch._C._functorch"
GENERATOR = max(x for x in vars(torch.utils.checkpoint) if "without_reentrant_generator" in x)
DELETED = None

CHECKPOINTS_LOOP = {"checkpoints": "loop", "reentrant": "loop"}
LOOP = CHECKPOINTS_LOOP | {"gradients": "loop"}
NOT_COMPILED = {"compiled": "not compiled"}
NO_GRADIENTS = dict.fromkeys((*LOOP, "guard"), "error")
NOTHING_BUT_ATTENTION = NO_GRADIENTS | {"convert": "error"}

# Each row has a private name, its replacement (in which `old` is the original), and the uses that
# then fall back or raise.
CHANGES = [
    ("", "", {}),
    (f"{FUNCTORCH}._vmap_increment_nesting", DELETED, LOOP),
    (f"{FUNCTORCH}._vmap_increment_nesting", "lambda size, _: old(size, 'same')", LOOP),
    (f"{FUNCTORCH}._add_batch_dim", "lambda x, axis, level: old(x.flip(0), axis, level)", LOOP),
    (f"{FUNCTORCH}.get_dynamic_layer_stack_depth", "lambda: 0", LOOP),
    (f"{FUNCTORCH}._unwrap_for_grad", "lambda x, level: old(x, level).detach()", {}),
    ("torch._functorch.utils.enable_single_level_autograd_function", DELETED, {}),
    ("torch._C._dispatch_keys", DELETED, {}),
    ("torch._C._dispatch_keys", "lambda x: old(torch.empty(0))", {}),
    ("torch._C._swap_tensor_impl", "lambda x, y: None", LOOP),
    ("torch._C._storage_Use_Count", "lambda x: 1", LOOP),
    ("torch._weight_norm", "lambda v, g, axis: v * g", LOOP),
    ("torch._grouped_mm", DELETED, {}),
    ("torch._foreach_add_", "lambda totals, addends: None", {}),
    ("torch._dynamo.eval_frame.DynamoStance", DELETED, {}),
    ("torch.autograd._get_sequence_nr", "lambda: 0", LOOP | {"convert": "error"}),
    ("torch._ops.HigherOrderOperator", "type('Other', (), {})", {}),
    ("torch._C._AutoDispatchBelowADInplaceOrView", DELETED, {}),
    ("torch._C._dynamo.eval_frame.get_eval_frame_callback", "lambda: print", {}),
    ("torch.utils._python_dispatch._disable_current_modes", DELETED, NOT_COMPILED),
    ("torch.nn.modules.module._global_forward_hooks_with_kwargs", DELETED, NOT_COMPILED),
    ("torch._C._storage_id", "id", NO_GRADIENTS),
    ("torch._C._push_on_torch_dispatch_stack", DELETED, NO_GRADIENTS),
    ("torch.nn.modules.batchnorm._NormBase", DELETED, NO_GRADIENTS),
    ("torch._C._disabled_torch_function_impl", DELETED, NOTHING_BUT_ATTENTION),
    ("torch.overrides._get_current_function_mode_stack", "list", NOTHING_BUT_ATTENTION),
    ("torch.utils._pytree.register_pytree_node", DELETED, NOTHING_BUT_ATTENTION),
    ("torch.utils._pytree.tree_leaves_with_path", DELETED, NOTHING_BUT_ATTENTION),
    (
        "torch.Tensor.__dlpack_c_exchange_api__",
        "None",
        dict.fromkeys(("attention", "convert"), "error"),
    ),
    (
        f"torch.utils.checkpoint.{GENERATOR}",
        "lambda *given, **named: old(*given, **named)",
        CHECKPOINTS_LOOP,
    ),
    # The reentrant kind no longer goes through the `apply` that we replace.
    (
        "torch.utils.checkpoint.CheckpointFunction",
        "type('Other', (), {'apply': property(lambda _: lambda f, _, *x: f(*x))})()",
        CHECKPOINTS_LOOP,
    ),
]


def test_each_change_costs_speed_or_gives_an_error_with_the_version():
    changes = [change[:2] for change in CHANGES]
    result = run_python("-m", "tests.compat.changed_torch", json.dumps(changes))
    found = [
        (*change, {use: x for use, x in outcomes.items() if x != "right"})
        for change, outcomes in zip(changes, json.loads(result.stdout), strict=True)
    ]
    unexpected = [str(x) for x in found if x not in CHANGES]
    assert not unexpected, "\n".join(unexpected)
