"""A sample of benchmarks/checking.py, in a process of its own, since Triton reads its settings on import."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "checking.py"


# No step shares a factor with the number of openings, so each sample goes through them in turn.
@pytest.mark.parametrize(("backend", "step"), [("C", 41), ("Python", 17), ("Triton", 18)])
@pytest.mark.real_time
@pytest.mark.usefixtures("real_clock")
def test_every_seeded_bug_is_caught_and_no_right_config_is_refused(backend, step):
    for module in {"C": [], "Python": ["torch"], "Triton": ["torch", "triton"]}[backend]:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    command = [sys.executable, SCRIPT, backend, f"--every={step}", "--no-peers"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(r"bugs caught, % +100 ", ran.stdout)
    assert re.search(r"right configs refused +0 ", ran.stdout)
