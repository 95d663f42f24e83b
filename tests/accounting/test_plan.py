"""`python -m jaxattn plan`."""

import pytest

from jaxattn.__main__ import main
from tests.support import run_python

dp_accounting = pytest.importorskip("dp_accounting")

WITHOUT_TORCH = """
import sys
from jaxattn.__main__ import main
assert main() == 0 and "torch" not in sys.modules
"""


def plan(flags):
    main(["plan", *flags.split()])


def table_in(printed):
    lines = printed.split("\n\n")[1].splitlines()[1:]
    return [[float(x.strip("*").replace(",", "")) for x in line.split()] for line in lines]


def reference_epsilon(noise, rate, steps):
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.pld.PLDAccountant().compose(step, int(steps)).get_epsilon(1e-5)


def test_a_target_gives_the_noise_of_each_batch_size_without_torch(tmp_path):
    given = "--examples 8000 --delta 1e-5 --epsilon 1 --batch-sizes 400 2000 --epochs 5"
    flags = [*given.split(), "--max-grad-norm", "0.5", "--plot", tmp_path / "plan.svg"]
    rows = table_in(run_python("-c", WITHOUT_TORCH, "plan", *flags).stdout)
    assert [row[:3] for row in rows] == [[400, 100, 5], [2000, 20, 5]]
    for size, steps, _, noise, epsilon, on_mean in rows:
        assert 0.995 < reference_epsilon(noise, size / 8000, steps) <= epsilon <= 1
        assert on_mean == pytest.approx(noise * 0.5 / size, rel=0.005)
    assert "noise on the mean gradient" in (tmp_path / "plan.svg").read_text()


def test_a_noise_multiplier_gives_epsilon_and_no_batch_exceeds_the_data(capsys):
    plan("--examples 200 --delta 1e-5 --noise-multiplier 4 --steps 10")
    rows = table_in(capsys.readouterr().out)
    assert [row[:2] for row in rows] == [[64, 10], [200, 10]]
    for size, steps, _, noise, epsilon, _ in rows:
        assert 1 <= epsilon / reference_epsilon(noise, size / 200, steps) < 1.01


def test_a_fallback_is_marked(capsys):
    plan("--examples 64 --delta 1e-14 --noise-multiplier 40 --steps 100")
    assert "*\n\nThe noise" in (printed := capsys.readouterr().out)
    assert '* From "rdp"' in printed


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--delta 2 --epsilon 1", "--delta must be below 1"),
        ("--delta 1e-5 --epsilon 0", "--epsilon must be above 0"),
        ("--delta 1e-5 --epsilon nan", "--epsilon must be"),
        ("--delta 1e-5", "one of the arguments --epsilon --noise-multiplier is required"),
        ("--delta 1e-5 --epsilon 1 --batch-sizes 101", "101 exceeds the 100 examples"),
        ("--delta 1e-5 --epsilon 1 --steps 0", "--steps must be above 0"),
        ("--delta 1e-5 --epsilon 1 --plot plan.txt", "--plot needs a suffix such as"),
        ("--delta 1e-5 --epsilon 1 --plot missing/plan.png", "there is no folder missing"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        plan(f"--examples 100 {flags}")
    printed = capsys.readouterr()
    assert words in printed.err
    assert not printed.out
