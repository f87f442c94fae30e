"""The real samples in ../shared/formats read as their README says, and survive a round trip."""

import collections
import json
from pathlib import Path

import pytest
from databases import tunewell
from foreign_files import as_its_tool_reads

from tunewell.catalog.open import open_database

SAMPLES = Path(__file__).parents[3] / "shared" / "formats"
pytestmark = pytest.mark.skipif(not SAMPLES.exists(), reason="../shared is absent")
BEST_CONVOLUTION = [32, 4, 1, 3, 1, 0, 1, 1, 15, 15]


def opened(pattern):
    (path,) = SAMPLES.glob(pattern)
    database = open_database(path)
    assert tunewell("validate", path).status == 0
    return list(database.decisions()), list(database.measurements())


def count(items):
    return dict(collections.Counter(items))


def test_migraphx():
    decisions, measurements = opened("migraphx/lum_*")
    assert count(each.kernel for each in decisions) == {"hipblaslt": 6, "fused_reduce": 5, "gpu::mlir_op": 3}
    assert not measurements and {(each.device, each.time_ms) for each in decisions} == {("", None)}
    assert next(each.config for each in decisions if each.kernel == "hipblaslt") == {"solution": 341092}
    assert decisions[0].problem["lens0"] == [1, 1500, 1024]
    assert (1500, 1024, 832) in [tuple(map(each.problem.get, "mnk")) for each in decisions]
    decisions, _ = opened("migraphx/device_keyed*")
    assert count(each.device.partition(":")[0] for each in decisions) == {"gfx942": 3, "gfx1100": 1}
    assert [each.config["block_size"] for each in decisions if each.kernel == "fused_reduce"] == [128, 256]


@pytest.mark.parametrize("pattern", ["miopen/*.txt", "miopen/*.bz2"])
def test_miopen(pattern):
    decisions, measurements = opened(pattern)
    assert count(len(each.problem["filter"]) for each in decisions) == {2: 120, 3: 80}
    assert sum(each.problem["layout"] == "NHWC" for each in decisions) == 36
    assert count(each.time_ms is None for each in measurements) == {False: 570, True: 13}
    best = min(decisions, key=lambda each: each.time_ms)
    assert (best.device, best.config, best.time_ms) == (
        "gfx90a68",
        {"solver": "ConvMlirIgemmFwdXdlops"},
        0.0072,
    )
    ones, eights = [1, 1], [8, 8]
    expected = [1280, eights, ones, 448, eights, 1, [0, 0], ones, ones, 0, "NCHW", "INT8", "F", 1]
    assert list(best.problem.values()) == expected


@pytest.mark.parametrize(
    ("pattern", "statuses", "config", "time_ms"),
    [
        ("kernel_tuner/test_*", [15, 0, 0], [768], 0.0317577),
        ("kernel_tuner/*A100.json", [180, 6, 14], BEST_CONVOLUTION, 0.5536),
        ("kernel_tuner/*unclosed*", [17, 1, 2], BEST_CONVOLUTION, 0.5536),
        ("t4/*", [90, 3, 7], BEST_CONVOLUTION, 0.5536),
        ("triton/*", [3, 0, 1], [128, 128, 32, 4, 1, 4], 0.026),
    ],
)
def test_searches(pattern, statuses, config, time_ms):
    (decision,), measurements = opened(pattern)
    found = collections.Counter(each.status for each in measurements)
    assert [found[status] for status in ("ok", "compile_error", "launch_error")] == statuses
    assert list(decision.config.values()) == config
    assert decision.time_ms == pytest.approx(time_ms, rel=1e-4)


@pytest.mark.parametrize(
    ("device", "counts", "sizes", "solution", "time_ms"),
    [
        ("gfx942", (99, 1, 0), [4096, 40, 4096], "Gemm_Hipblaslt_TN_23386", 0.0179643),
        ("gfx1151", (31, 6, 2), [512, 1, 768, 512, 38400, 512], "Gemm_Rocblas_-9", 0.00968476),
    ],
)
def test_tunableop(device, counts, sizes, solution, time_ms):
    decisions, measurements = opened(f"tunableop/{device}*")
    defaults = sum(each.config["solution"] == "Default" for each in decisions)
    assert (len(decisions), len({each.kernel for each in decisions}), defaults) == counts
    assert [each.time_ms for each in measurements if each.status == "ok"] == [
        each.time_ms for each in decisions
    ]
    (found,) = [each for each in decisions if list(each.problem.values()) == sizes]
    assert (found.device.partition(":")[0], found.config["solution"], found.time_ms) == (
        device,
        solution,
        time_ms,
    )


@pytest.mark.parametrize(
    ("pattern", "total", "device", "problem", "config"),
    [
        ("*B200*", 17, "NVIDIA_B200", [128, 1856], [64, 128, 64, 1, 8, 3]),
        (
            "*MI300X*",
            18,
            "AMD_Instinct_MI300X",
            [128, 384, "fp8_w8a8", [128, 128]],
            [128, 128, 128, 8, 8, 2, 0],
        ),
        (
            "*/*down*",
            18,
            "NVIDIA_H20",
            [257, 256, "fp8_w8a8", [128, 128], True],
            [64, 128, 128, 16, 4, 3, True],
        ),
    ],
)
def test_fused_moe(pattern, total, device, problem, config):
    decisions, measurements = opened(f"fused_moe/{pattern}")
    assert (len(decisions), measurements) == (total, [])
    (found,) = [each for each in decisions if each.problem["M"] == 1024]
    assert (found.device, list(found.problem.values())[1:], list(found.config.values())) == (
        device,
        problem,
        config,
    )


@pytest.mark.parametrize("native", ["all.json", "all.db", "all", "all.csv"])
@pytest.mark.parametrize("folder", ["migraphx", "kernel_tuner", "t4", "tunableop", "fused_moe"])
def test_round_trips(folder, native, tmp_path):
    for number, path in enumerate(each for each in (SAMPLES / folder).rglob("*") if each.is_file()):
        back, between = tmp_path / path.name, tmp_path / str(number) / native
        assert tunewell("convert", path, between).status == 0
        assert tunewell("convert", between, back, "--to", folder).status == 0
        if path.suffix == ".csv":
            assert as_its_tool_reads(back) == as_its_tool_reads(path)
            continue
        text = path.read_text()
        expected = json.loads(text[:-1] + "}}" if "unclosed" in path.name else text)
        if "keyed" in path.name:
            expected = [
                [device, [each for each in entries if each[1] is not None]] for device, entries in expected
            ]
        elif folder == "fused_moe":
            expected.pop("triton_version", None)
            assert back.read_text().strip() == json.dumps(expected, indent=4)
        assert as_its_tool_reads(back) == json.dumps(expected, sort_keys=True)
