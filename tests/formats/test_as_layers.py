"""Other tools' files as a kernel's `databases`, and as data to train on."""

import json

import foreign_files as files
import pytest
from databases import tunewell
from foreign_files import KINDS, made, saved

import tunewell as tw
from tunewell.catalog.open import open_database


@pytest.fixture
def on_device(monkeypatch):
    def become(*fields):
        monkeypatch.setattr("tunewell.core.call.host_device", lambda: tw.Device(*fields))

    return become


def kernel_like(decision, configs, path, **options):
    """A kernel whose key and space are those of a file's records, and whose default is not the winner."""
    names = ", ".join([*decision.problem, *configs[0]])
    scope = {}
    exec(f"def function({names}): return 0", scope)
    space = tw.Space.of(sorted(configs, key=lambda config: config == decision.config))
    source, key = tw.Python(scope["function"]), list(decision.problem)
    return tw.Kernel(decision.kernel or "any", source, space=space, key=key, databases=[path], **options)


@pytest.mark.parametrize(
    ("kind", "device", "origin"),
    [
        ("migraphx-keyed", ("hip", "MI300X", "gfx942:sramecc+:xnack-", 1 << 37, 304), "inherited"),
        ("migraphx-sqlite", ("hip", "MI300X", "gfx942:sramecc+:xnack-", 1 << 37, 304), "inherited"),
        ("tunableop", ("hip", "MI300X", "gfx942:sramecc+:xnack-", 1 << 37, 304), "inherited"),
        ("miopen", ("hip", "MI210", "gfx90a", 1 << 36, 104), "inherited"),
        ("kernel-tuner", ("cuda", "NVIDIA A100-PCIE-40GB", "sm_80", 40 << 30, 108), "inherited"),
        ("fused-moe", ("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 80 << 30, 132), "inherited"),
        *[(kind, ("cuda", "NVIDIA L4", "sm_89", 24 << 30, 58), "nearest") for kind in KINDS],
    ],
)
def test_a_file_is_inherited_on_its_device_and_nearest_elsewhere(kind, device, origin, tmp_path, on_device):
    on_device(*device)
    path = made(kind, tmp_path)
    decision = next(each for each in open_database(path).decisions() if "gfx1100" not in each.device)
    other = {
        name: "other" if isinstance(value, str) else value + 1 for name, value in decision.config.items()
    }
    kernel = kernel_like(decision, [other, decision.config], path, mode="serve")
    found = kernel.resolve(**decision.problem)
    assert (found.config, found.origin, found.time_ms, found.path) == (decision.config, origin, None, path)
    with tw.options(mode="strict"), pytest.raises(tw.NotTuned):
        kernel.resolve(**decision.problem)


def test_nearest_goes_by_the_named_fields(tmp_path):
    configs = json.loads(made("fused-moe", tmp_path).read_text())
    decision = next(open_database(tmp_path).decisions())
    kernel = kernel_like(decision, list(configs.values()), tmp_path, mode="serve")
    assert kernel.resolve(**decision.problem | {"M": 26}).config == configs["25"]


def test_triton_keys_take_the_kernels_names(tmp_path):
    for seed in range(4):
        made("triton", tmp_path / str(seed), 6, seed)
    space = {"BLOCK_M": [16, 32, 48, 64, 80, 96], "BLOCK_N": [64], "BLOCK_K": [32]}
    space = tw.Space(space | {"num_warps": [4], "num_stages": [3]})
    source = tw.Python(lambda m, n, **config: 0)
    kernel = tw.Kernel("matmul", source, space=space, key=["m", "n"], mode="serve", databases=[tmp_path])
    winners = {each.problem["key0"]: each.config["BLOCK_M"] for each in open_database(tmp_path).decisions()}
    assert len(set(winners.values())) > 1
    assert {m: kernel.resolve(m + 1, 512).config["BLOCK_M"] for m in winners} == winners


def test_a_search_starts_from_a_files_measurements(tmp_path):
    path = made("kernel-tuner", tmp_path, 200)
    database = open_database(path)
    decision, configs = next(database.decisions()), [each.config for each in database.measurements()]
    found = kernel_like(decision, configs, path, budget=4).resolve(problem_size=(640, 256))
    assert found.origin == "tuned" and decision.config in [each.config for each in found.measurements]


@pytest.mark.parametrize("kind", KINDS)
def test_train_learns_from_it_or_says_why_not(kind, tmp_path):
    pytest.importorskip("torch")
    path = made(kind, tmp_path / "in", 12)
    if kind == "triton":
        path = tmp_path / "cache"
        for seed in range(6):
            made(kind, path / str(seed), 6, seed)
    elif kind == "kernel-tuner":
        caches = [
            saved(tmp_path / f"{at}.json", files.kernel_tuner(8, at).replace("512,", f"{at + 1}00,", 1))
            for at in range(6)
        ]
        path = tmp_path / "all.db"
        assert tunewell("merge", *caches, "-o", path).status == 0
    ran = tunewell("train", path, "-o", tmp_path / "model.safetensors")
    if kind in ("miopen", "triton", "kernel-tuner"):
        assert ran.status == 0 and tw.Selector.load(tmp_path / "model.safetensors")
    else:
        assert ran.status == 2 and "Too little data" in ran.err
