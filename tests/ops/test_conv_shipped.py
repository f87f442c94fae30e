"""The selectors and decisions that ship with the convolutions."""

import runpy
from pathlib import Path

import pytest

import tunewell as tw
from tunewell.ops.conv import solvers

SCRIPT = Path(__file__).parents[2] / "scripts" / "train_conv.py"
OPS = [solvers.forward, solvers.backward_data, solvers.backward_weight]


def test_they_are_small():
    assert sum(each.stat().st_size for each in solvers.SHIPPED.iterdir()) < 1_500_000


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_an_unseen_shape_is_served_from_them_without_timing(op, primed, spent):
    direction = solvers.DIRECTIONS[op.name]
    problem = runpy.run_path(str(SCRIPT))["draw_problem"]("a test", direction)
    with tw.options(mode="serve"):
        decision = op.resolve(*solvers.made_up(direction, problem._asdict()))
    assert decision.origin == "nearest"
    assert Path(decision.path).parent == solvers.SHIPPED
    assert spent("trials") == 0
