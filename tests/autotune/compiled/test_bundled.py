"""Triton's binaries in bundles, the count of compiles, and configs that cannot fit in shared memory."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from projects import call_until_tuned
from triton_kernels import blocks, increment, matmul, over, randn, tiles

import tunewell as tw
from tunewell.catalog.bundle import Bundle
from tunewell.catalog.open import open_database
from tunewell.cli.main import main
from tunewell.core.errors import FormatError
from tunewell.triton import autotune

pytestmark = pytest.mark.usefixtures("fresh_cache")


def tuned(configs=(16, 64), function=increment.fn):
    """With nothing in Triton's memory, as in a new process."""
    return autotune(blocks(*configs), [], name="increment")(triton.jit(function))


def bumped(kernel, n, **keywords):
    binary = kernel[over(n)](x := torch.zeros(n), n, **keywords)
    assert x.eq(1).all()
    return binary


@pytest.fixture
def serve(tmp_path, fresh_cache, spent):
    """Bundles what is stored, and serves from that alone."""

    def bundle_and_serve(mode="strict"):
        with pytest.raises(SystemExit, match="0"):
            main(["bundle", "-o", str(path := tmp_path / "out.zip")])
        fresh_cache()
        tw.configure(databases=[path], home=tmp_path / "server", mode=mode)
        spent("compiles"), spent("trials")
        return path

    return bundle_and_serve


@pytest.mark.parametrize(("target", "suffix"), [("sm_90", "cubin"), ("gfx942", "hsaco")])
def test_other_lengths_get_the_binary_that_triton_would_compile(driver, serve, spent, caplog, target, suffix):
    driver(target)
    bumped(tuned(), 100)
    serve()
    kernel = tuned()
    served = {n: bumped(kernel, n).asm[suffix] for n in (100, 1, 160, 33)}
    assert (spent("compiles"), spent("trials")) == (0, 0) and spent("binary_hits") and not caplog.text
    for n in 1, 160:
        assert served[n] == bumped(triton.jit(increment.fn), n, BLOCK=64).asm[suffix]


def test_kernels_with_nothing_to_decide_are_bundled_and_heuristics_see_each_length(
    driver, adopt, serve, spent
):
    def kernels():
        block = {"BLOCK": lambda named: 16 if named["n"] % 16 else 32}
        sole = triton.autotune([triton.Config({}, num_warps=2)], [])(triton.jit(increment.fn))
        return triton.heuristics(block)(triton.jit(increment.fn)), triton.heuristics(block)(sole)

    driver()
    bumped(early := triton.jit(increment.fn), 7, BLOCK=8)
    adopt()
    bumped(early, 16, BLOCK=8)
    assert spent("compiles") == 1
    for kernel in kernels():
        bumped(kernel, 100)
    serve()
    for kernel in kernels():
        bumped(kernel, 1), bumped(kernel, 64), bumped(kernel, 9)
    assert not spent("compiles")


class Edited:
    def increment(x, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, mask=at < n) * 2 + 1, mask=at < n)


@pytest.mark.parametrize("change", ["source", "target", "setting", "release"])
def test_a_binary_serves_only_what_built_it_and_a_compile_is_logged(
    driver, serve, spent, caplog, monkeypatch, change
):
    driver()
    bumped(tuned([16]), 1)
    serve("serve")
    if change == "target":
        driver("gfx942")
    elif change == "setting":
        monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    elif change == "release":
        monkeypatch.setattr("tunewell.toolchain.triton_binaries._toolchain", lambda target: "another")
    for _ in range(2):  # The second finds it in Triton's own cache.
        bumped(tuned([16], Edited.increment if change == "source" else increment.fn), 1)
    assert (spent("compiles"), spent("binary_hits")) == (1, 0)
    [logged] = caplog.messages
    assert logged.startswith("Triton compiled increment(x: *fp32:16, n=1, BLOCK=16, num_warps=4")


def test_a_damaged_binary_costs_a_compile_and_a_warning(driver, serve, spent):
    driver()
    bumped(tuned([16]), 1)
    with zipfile.ZipFile(path := serve()) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data[:-9] if name.endswith(".triton") else data)
    with pytest.warns(UserWarning, match="does not match its checksum"):
        bumped(tuned([16]), 1)
    assert spent("compiles") == 1


def test_a_stored_bundle_opens_and_a_wrong_entry_is_refused(tmp_path):
    path = Path(__file__).parents[2] / "files/version2.zip"
    (bundle := Bundle(path)).verify()
    assert [each.config["BLOCK"] for each in bundle.decisions()] == [64]
    assert {each.about["arch"] for each in bundle.binaries()} == {"sm_90"}
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    manifest["binaries"][0]["arch"] = 90
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
    with pytest.raises(FormatError, match="a Triton binary is described wrongly"):
        Bundle(tmp_path / "bad.zip")


@pytest.mark.parametrize(("target", "suffix"), [("sm_90", "cubin"), ("gfx942", "hsaco")])
def test_in_the_background_another_process_compiles_what_triton_would(
    driver, fresh_cache, spent, monkeypatch, target, suffix
):
    driver(target).is_run, hits, x = False, [], torch.zeros(160)
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    kernel = autotune(blocks(16, 64), [], check=False, mode="background")(triton.jit(increment.fn))
    call_until_tuned(lambda: kernel[over(160)](x, 160))
    assert (hits, spent("compiles")) == ([False, True], 2)  # Only the guess was compiled here.
    fresh_cache()
    tritons = triton.jit(increment.fn).warmup(x, 160, BLOCK=64, num_stages=3, grid=(1,))
    assert kernel[over(160)](x, 160).asm[suffix] == tritons.asm[suffix]


@pytest.mark.parametrize(("target", "mode"), [("sm_90", "tune"), ("gfx942", "tune"), ("sm_90", "background")])
def test_a_config_that_cannot_fit_is_dropped_early_and_remembered(
    driver, home, fresh_cache, spent, target, mode
):
    def search(rows):
        configs = [triton.Config({"BM": 32, "BN": 32, "BK": size, "SPLIT": 1}) for size in (32, 64)]
        kernel = autotune(configs, ["M"], check=False, mode=mode)(triton.jit(matmul.fn))
        call_until_tuned(lambda: kernel[tiles(rows, 32)](a, a, a.clone(), rows, 32, 32))

    def compiled(size):
        return triton.jit(matmul.fn).warmup(a, a, a, 32, 32, 32, 32, 32, size, grid=(1,))

    stub, a = driver(target), torch.zeros(64, 32, dtype=torch.float16)
    # One fits exactly, so a size that is too large by a byte would lose it.
    stub.is_run, stub.shared_memory, needed = (
        False,
        compiled(32).metadata.shared,
        compiled(64).metadata.shared,
    )
    cache = fresh_cache()
    search(32)
    assert spent("compiles") == 1
    assert [len(list(cache.rglob(f"*.{stage}"))) for stage in ("ttgir", "llir")] == [2, 1]
    cache = fresh_cache()
    search(64)
    assert len(list(cache.rglob("*.ttir"))) == 1
    reasons = [each.notes["reason"] for each in open_database(home).measurements() if each.status != "ok"]
    assert len(reasons) == 2 and all(f"shared memory, Required: {needed}," in each for each in reasons)


def total(x, out, n, BLOCK: tl.constexpr):
    """Blocks that hold all of `x` give the same bits, and others do not."""
    result = 0.0
    for start in tl.static_range(0, 32, BLOCK):
        part = 0.0
        for at in range(BLOCK):
            part += tl.load(x + start + at, mask=start + at < n, other=0.0)
        result += part
    tl.store(out, result)


@pytest.mark.parametrize("was_tuned_so", [True, False])
def test_a_reproducible_server_gives_the_defaults_bits_and_compiles_nothing(
    driver, serve, spent, was_tuned_so
):
    def summed(kernel, n, **config):
        kernel[(1,)](randn(n), out := torch.zeros(1), n, **config)
        return out.item()

    def kernel():
        return autotune(blocks(8, 16, 32, 64), [], name="total")(triton.jit(total))

    driver()
    tw.configure(reproducible=was_tuned_so)
    summed(kernel(), 7)
    serve()
    tw.configure(reproducible=True)
    served, sums, winners = kernel(), [], []
    for n in 7, 5, 21:
        sums.append(summed(served, n))
        winners.append(served.best_config.kwargs["BLOCK"])
    assert (winners, spent("trials"), spent("compiles")) == ([64, 64, 8], 0, 0)
    assert sums == [summed(triton.jit(total), n, BLOCK=8) for n in (7, 5, 21)]
