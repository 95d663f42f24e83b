"""The clipping rules that both packages share, on NumPy arrays."""

import math

import numpy as np
import pytest

from jaxattn._core.clipping import IEEE, SquaredNorms, clipping_weights, exact_weight
from jaxattn._core.clipping_rules import check_clipping

NAMES = ["embed.weight", "layers.1.weight", "layers.1.bias", "layers.10.weight"]


@pytest.mark.parametrize(
    ("rule", "given", "bounds", "groups", "sensitivity"),
    [
        ("flat", np.float32(2), [2], [0, 0, 0, 0], 2),
        ("automatic", 2, [2], [0, 0, 0, 0], 2),
        ("per_layer", 3, [1.5] * 4, [0, 1, 2, 3], 3),
        ("per_layer", [1, 2, 2, 4], [1, 2, 2, 4], [0, 1, 2, 3], 5),
        ("per_layer", np.array([1, 2, 2, 4]), [1, 2, 2, 4], [0, 1, 2, 3], 5),
        ("per_layer", {"layers.1": 3, "": 4}, [3, 4], [1, 0, 0, 1], 5),
        ("per_layer", {"embed.": 3, "layers": 4}, [3, 4], [0, 1, 1, 1], 5),
        ("per_layer", {"embed": 1, "layers": {1: 2, "": 2}}, [1, 2, 2], [0, 1, 1, 2], 3),
        ("per_layer", {("layers", 10): math.inf, "": 1}, [math.inf, 1], [1, 1, 1, 0], math.inf),
    ],
)
def test_parameters_are_assigned_to_bounds(rule, given, bounds, groups, sensitivity):
    expected = rule, tuple(bounds), dict(zip(NAMES, groups, strict=True)), sensitivity
    assert check_clipping(rule, given, NAMES) == expected


@pytest.mark.parametrize(
    ("rule", "given", "error", "words"),
    [
        ("adaptive", 1, ValueError, "clipping must be 'flat', 'automatic' or 'per_layer'"),
        ("flat", [1] * 4, TypeError, "several bounds need clipping='per_layer'"),
        ("automatic", math.inf, ValueError, "must be finite"),
        ("per_layer", [1, 1], ValueError, "one bound for each of the 4 trainable"),
        ("per_layer", [1, 1, 0, 1], ValueError, "above 0"),
        ("per_layer", {"": "1"}, TypeError, "must be a number"),
        ("per_layer", {"layers": 1}, ValueError, "no bound for 'embed.weight'"),
        ("per_layer", {"": 1, "layer": 1}, ValueError, "'layer', which applies to no trainable"),
        ("per_layer", {"": 1, "embed": 1, "embed.": 2}, ValueError, "more than one bound"),
    ],
)
def test_bad_rules_and_bounds_are_refused(rule, given, error, words):
    with pytest.raises(error, match=words):
        check_clipping(rule, given, NAMES)


def weights_of(norms, max_norm, rule, error=None):
    value = np.float32(norms) ** 2
    error = 10 * value if error is None else np.float32(error)
    squares = SquaredNorms(value, error, np.zeros_like(value))
    with np.errstate(all="ignore"):
        limits = np.finfo(np.float32)
        return clipping_weights(np, squares, np.float32(max_norm), limits, IEEE.max_error, rule)


@pytest.mark.parametrize(
    ("rule", "expected"), [("flat", [1, 1, 0.5]), ("automatic", [200, 2 / 1.01, 2 / 4.01])]
)
def test_weights_follow_the_rule_and_never_exceed_it(rule, expected):
    weights, is_trusted = weights_of([0, 1, 4, np.nan], 2, rule)
    np.testing.assert_allclose(weights[:3], expected, rtol=1e-6)
    assert weights[2] < expected[2]
    assert is_trusted.tolist() == [True, True, True, False]
    exact = exact_weight(np, np.array([1, 4]) / 8, 2, rule, unit=8) / 8
    np.testing.assert_allclose(exact, expected[1:])


def test_a_group_needs_an_exact_norm_only_if_it_may_be_clipped():
    norms, error = [[4, 4, 4], [1e-3, 1e-3, np.inf]], [[160] * 3, [1, 1e3, 0]]
    weights, is_trusted = weights_of(norms, [[2], [0.01]], "per_layer", error)
    np.testing.assert_allclose(weights[:, 0], [0.5, 1], rtol=1e-6)
    assert is_trusted.tolist() == [True, False, False]
