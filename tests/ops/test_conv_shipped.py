"""The selectors and decisions that ship with the convolutions."""

import json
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
def test_they_were_made_from_todays_spaces(op):
    decisions = json.loads((solvers.SHIPPED / "decisions.json").read_text())["decisions"]
    spaces = {each["space"] for each in decisions if each["kernel"] == op.name}
    assert spaces == {op._declaration.space}, f"Run {SCRIPT.name} again."


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_an_unseen_shape_is_served_from_them_without_timing(op, primed, spent):
    direction = solvers.DIRECTIONS[op.name]
    problem = runpy.run_path(str(SCRIPT))["draw_problem"]("a test", direction)
    with tw.options(mode="serve"):
        decision = op.resolve(*solvers.made_up(direction, problem._asdict()))
    assert decision.origin in ("predicted", "nearest")  # The first only on the CPU that they were made on.
    assert Path(decision.path).parent == solvers.SHIPPED
    assert spent("trials") == 0


def test_the_selector_has_learned_that_a_pointwise_layer_needs_no_general_solver():
    selector = tw.Selector.load(solvers.SHIPPED / "conv3d.safetensors")
    problem = solvers.Problem(2, 1, 48, 96, 8, 14, 14, *[1] * 6, 0, 0, 0, 1, 1, 1, 1, 1, 0, 2)
    candidates = [{"solver": "pytorch"}, {"solver": "pointwise", "VECTORS": 2, "CACHE": 24}]
    assert selector.rank(problem._asdict(), candidates)[0]["solver"] == "pointwise"
