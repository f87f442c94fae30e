"""Whole programs under `tunewell run`: on the interpreter, or in `make gpu-check` on a GPU."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import triton
from projects import finish, wait_until
from tools import LIBRARIES

HERE = Path(__file__).parent
STEP = HERE / "library_step.py"
RULES = """
[kernels."fla.*"]
bucket = { T = "pow2" }
budget = 2

[kernels."liger_kernel.ops.rms_norm.*"]
space = { num_warps = [8] }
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
# BLOCK changes the order of the sums, and ROWS does not. The ranks disagree on which configs are fast.
RANKS = """
import os, sys
rank = int(os.environ["RANK"])
os.environ["TUNEWELL_HOME"] += f"-{rank}"
import torch, triton, triton.language as tl, tunewell as tw
launched = []
def grid(meta):
    launched.append(meta["BLOCK"] * meta["ROWS"])
    return (4 // meta["ROWS"],)
def do_bench(run, quantiles):
    run()
    return [1 / launched[-1] if rank else launched[-1]] * 3
@triton.jit
def sums(x, out, n, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    for step in tl.static_range(ROWS):
        row, partial = tl.program_id(0) * ROWS + step, tl.zeros((BLOCK,), tl.float32)
        for start in tl.static_range(0, 256, BLOCK):
            partial += tl.load(x + row * n + start + tl.arange(0, BLOCK))
        tl.store(out + row, tl.sum(partial))
configs = [triton.Config({"BLOCK": block, "ROWS": rows}) for block in (64, 32, 256) for rows in (1, 2)]
torch.manual_seed(0)
x = torch.randn(4, 256).to(os.environ.get("ADOPTION_DEVICE", "cpu"))
def result(kernel):
    kernel[grid](x, out := x.new_empty(4), 256)
    return out.tolist(), kernel.best_config.kwargs
same = result(triton.autotune(configs, ["n"], do_bench=do_bench)(sums))
with tw.options(reproducible=False):
    torch.save([same, result(triton.autotune(configs, [], do_bench=do_bench)(sums))], f"{rank}.pt")
"""
# Once the guess has been compiled, the assembler hangs.
LEAVING = """
import pathlib, time, stand_ins, torch, triton
from triton_kernels import blocks, increment, over
stand_ins.driver.is_run = False  # The interpreter patches Triton's language under a thread that compiles.
kernel = triton.autotune(blocks(16, 64), [])(increment)
x, pid = torch.zeros(100), pathlib.Path("pid")
while not (pid.exists() and pid.read_text()):
    kernel[over(100)](x, 100)
    time.sleep(0.01)
"""
HANGING = """#!/bin/sh
case "$*" in *--gpu-name*) if [ -e once ]; then echo $$ > pid; exec sleep 600; fi; touch once;; esac
exec {} "$@"
"""


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    if "ADOPTION_DEVICE" not in os.environ:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    paths = [os.environ["PYTHONPATH"], HERE, HERE.parent, *LIBRARIES.values()]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))


def run(project, *words, flags=(), **environment):
    """What it said on stderr."""
    ran = project.tunewell("run", *flags, sys.executable, *words, **environment)
    assert ran.status == 0, ran.err
    return ran.err


def are_equal(one, other):
    results = [[each for step in torch.load(path)["results"] for each in step] for path in (one, other)]
    return all(map(torch.equal, *results)) and len(results[0]) == len(results[1]) > 0


def served_from_a_bundle(project, tmp_path, **settings):
    """Merges first.db and bundles it. Then serves other lengths from another folder, with empty caches."""
    assert project.tunewell("merge", "first.db", "-o", "all.json").status == 0
    bundled = project.tunewell("bundle", "all.json", "-o", "model.zip", **settings)
    assert bundled.status == 0 and "warning" not in bundled.err
    server = {
        "TUNEWELL_DATABASES": shutil.move(project.folder / "model.zip", tmp_path),
        "TUNEWELL_HOME": tmp_path / "server",
        "TRITON_CACHE_DIR": tmp_path / "empty",
    }
    said = run(project, STEP, "served.pt", 1, 7, 16, flags=["--mode", "strict"], **settings | server)
    assert "6 kernels adopted" in said and "0 searches, 0 trials" in said and "missed" not in said
    assert " 0 compiles" in said and not list(server["TRITON_CACHE_DIR"].rglob("*.ttir"))


@pytest.mark.needs("fla", "liger_kernel")
def test_real_libraries_have_their_misses_tuned_and_then_give_tritons_own_bits(project, tmp_path):
    rules = {"TUNEWELL_RULES": project.write("rules.toml", RULES)}
    said = run(project, STEP, "guessed.pt", 5, flags=["--mode", "serve"], **rules)
    assert "0 trials" in said and "missed: 6 problems of fla." in said
    words = ["--misses", project.home, *(f"--module={each}" for each in ("stand_ins", "fla", "liger_kernel"))]
    tuned = project.tunewell("tune", *words, "--json", TUNEWELL_STORE="first.db", **rules)
    assert tuned.status == 0 and [each["origin"] for each in tuned.json] == ["tuned"] * 6, tuned.err
    served_from_a_bundle(project, tmp_path, **rules)
    stock = project._start([STEP, "stock.pt", 1, 7, 16], {"SAME_AS": "served.pt"})
    assert finish(stock).status == 0 and are_equal(project.folder / "served.pt", project.folder / "stock.pt")


@pytest.mark.needs("fla", "liger_kernel")
def test_real_libraries_are_tuned_in_a_run_and_then_served_with_no_compile(project, tmp_path):
    """With Triton's real compiler, and where there is no GPU, over the stub driver."""
    settings = {"TUNEWELL_RULES": project.write("rules.toml", RULES), "TRITON_INTERPRET": 0}
    settings["TRITON_CACHE_DIR"] = tmp_path / "triton"
    said = run(project, STEP, "tuned.pt", 5, TUNEWELL_STORE="first.db", **settings)
    assert "tunewell: 6 kernels adopted, in 1 process" in said and "6 searches, 12 trials" in said
    assert "gain over the first config" in said and "not adopted" not in said
    served_from_a_bundle(project, tmp_path, **settings)


def test_a_miss_that_cannot_be_made_up_names_the_command_that_tunes_it(project):
    project.write("lookup.py", GATHER)
    assert "missed: 1 problem of lookup.gather" in run(project, "lookup.py", flags=["--mode", "serve"])
    refused = project.tunewell("tune", "--misses", project.home, "--module", "lookup")
    [command] = re.findall(r"`(tunewell run .*) \.\.\.`", refused.err)
    assert refused.status and shlex.split(command)[2:] == ["--mode", "tune", "python", "lookup.py"]
    assert "1 search, 2 trials" in run(project, "lookup.py", flags=["--mode", "tune"])


def test_ranks_with_separate_homes_and_opposite_timings_give_equal_bits(project):
    project.write("ranks.py", RANKS)
    # They meet through a file, so that no server listens.
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={project.folder}/store",
    ]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    said = run(project, *torchrun, "ranks.py", TUNEWELL_REPRODUCIBLE=1, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)
    assert "1 kernel adopted, in 2 processes" in said and "cost of `reproducible`" in said
    (first, first_free), (second, second_free) = (
        torch.load(project.folder / f"{rank}.pt") for rank in (0, 1)
    )
    assert first[0] == second[0] and first_free[0] != second_free[0]
    assert (first[1], second[1]) == ({"BLOCK": 64, "ROWS": 1}, {"BLOCK": 64, "ROWS": 2})


def test_exit_ends_a_compile_in_the_background(project, tmp_path, monkeypatch):
    monkeypatch.delenv("ADOPTION_DEVICE", raising=False)  # The stub driver is NVIDIA's on any machine.
    project.write("leaving.py", LEAVING)
    project.write("ptxas", HANGING.format(triton.knobs.nvidia.ptxas.path)).chmod(0o755)
    settings = {"TRITON_PTXAS_PATH": project.folder / "ptxas", "TRITON_CACHE_DIR": tmp_path / "triton"}
    said = run(project, "leaving.py", flags=["--mode", "background"], TRITON_INTERPRET=0, **settings)
    assert "1 kernel adopted" in said and "Traceback" not in said and "Warning" not in said
    assembler = Path("/proc", (project.folder / "pid").read_text().strip(), "cwd")
    wait_until(lambda: not assembler.exists())
