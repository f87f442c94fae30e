"""Whole programs under `tunewell run`: on the interpreter, or in `make gpu-check` on a GPU."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from projects import finish
from tools import LIBRARIES

HERE = Path(__file__).parent
STEP = HERE / "library_step.py"
RULES = """
[kernels."fla.*"]
bucket = { T = "pow2" }
budget = 3

[kernels."liger_kernel.ops.rms_norm.*"]
space = { num_warps = [2, 8] }
"""
GATHER = """
import os, torch, triton, triton.language as tl
@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], ["n"])
@triton.jit
def gather(x, places, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + tl.load(places + at, mask=at < n, other=0)), mask=at < n)
if __name__ == "__main__":
    x = torch.randn(40, device=os.environ.get("ADOPTION_DEVICE", "cpu"))
    places, out = torch.arange(40).flip(0).to(x.device), torch.zeros_like(x)
    gather[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, places, out, 40)
    assert torch.equal(out, x.flip(0))
"""


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path_factory):
    if "ADOPTION_DEVICE" not in os.environ:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    paths = [os.environ["PYTHONPATH"], HERE, *LIBRARIES.values()]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))


def run(project, *words, flags=(), **environment):
    """What it said on stderr."""
    ran = project.tunewell("run", *flags, sys.executable, *words, **environment)
    assert ran.status == 0, ran.err
    return ran.err


def are_equal(one, other):
    results = [[each for step in torch.load(path)["results"] for each in step] for path in (one, other)]
    return all(map(torch.equal, *results)) and len(results[0]) == len(results[1]) > 0


@pytest.mark.needs("fla", "liger_kernel")
def test_real_libraries_are_tuned_and_bundled_and_then_serve_other_lengths(project, tmp_path):
    project.write("rules.toml", RULES)
    said = run(project, STEP, "tuned.pt", 20, flags=["--rules", "rules.toml"], TUNEWELL_STORE="first.db")
    assert "tunewell: 6 kernels adopted, in 1 process" in said and "6 searches, 18 trials" in said
    assert "gain over the first config" in said and "not adopted" not in said
    assert project.tunewell("merge", "first.db", "-o", "all.json").status == 0
    assert project.tunewell("bundle", "all.json", "-o", "model.zip").status == 0

    server = {"TUNEWELL_HOME": tmp_path / "server", "TUNEWELL_DATABASES": "model.zip"}
    said = run(project, STEP, "served.pt", 1, 7, 16, flags=["--mode=strict", "--rules=rules.toml"], **server)
    assert "6 kernels adopted" in said and "0 searches, 0 trials" in said and "missed" not in said
    if "ADOPTION_DEVICE" in os.environ:
        assert " 0 compiles" in run(
            project,
            STEP,
            "again.pt",
            33,
            flags=["--mode=strict", "--rules=rules.toml"],
            TRITON_CACHE_DIR=tmp_path / "empty",
            **server,
        )

    stock = project._start([STEP, "stock.pt", 1, 7, 16], {"SAME_AS": "served.pt"})
    assert finish(stock).status == 0 and are_equal(project.folder / "served.pt", project.folder / "stock.pt")


@pytest.mark.needs("fla", "liger_kernel")
def test_the_misses_of_real_libraries_are_tuned_without_the_program(project):
    rules = {"TUNEWELL_RULES": project.write("rules.toml", RULES)}
    said = run(project, STEP, "out.pt", 5, flags=["--mode", "serve"], **rules)
    assert "0 trials" in said and "missed: 6 problems of fla." in said
    modules = [f"--module={name}" for name in ("interpreter_gaps", "fla", "liger_kernel")]
    tuned = project.tunewell("tune", "--misses", project.home, *modules, "--json", **rules)
    assert tuned.status == 0 and [each["origin"] for each in tuned.json] == ["tuned"] * 6, tuned.err
    assert "0 trials" in run(project, STEP, "out.pt", 5, flags=["--mode", "strict"], **rules)


def test_a_miss_that_cannot_be_made_up_names_the_command_that_tunes_it(project):
    project.write("lookup.py", GATHER)
    assert "missed: 1 problem of lookup.gather" in run(project, "lookup.py", flags=["--mode", "serve"])
    refused = project.tunewell("tune", "--misses", project.home, "--module", "lookup")
    [command] = re.findall(r"`(tunewell run .*) \.\.\.`", refused.err)
    assert refused.status and shlex.split(command)[2:] == ["--mode", "tune", "python", "lookup.py"]
    assert "1 search, 2 trials" in run(project, "lookup.py", flags=["--mode", "tune"])
