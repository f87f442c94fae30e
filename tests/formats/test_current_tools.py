"""Files as the current releases of KTT, MIGraphX, PyTorch, vLLM and SGLang write and look for them."""

import json

import foreign_files as files
import pytest
from databases import decided, snapshot, tunewell, written
from foreign_files import MI300, MOE_NAME, made, saved

from tunewell.catalog.open import open_database
from tunewell.core.records import Build

FP8_NAME = "N=1536,K=7168,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
STAMP = "2025-05-06 07:08:09.123456789 UTC"


def decisions(path):
    return list(open_database(path).decisions())


def loaded(path):
    return json.loads(path.read_text())


def converted(source, name, to, *more):
    """By way of a database, so that only what is stored counts."""
    between, out = source.parent / "between.db", source.parent / "out" / name
    assert tunewell("convert", source, between).status == 0
    assert (ran := tunewell("convert", between, out, "--to", to, *more)).status == 0, ran.err
    return out


def ktt_result(config, micros, name, unit, compiling):
    return {
        "configuration": config,
        "correctness": 1,
        "invalidity": "correct",
        "measurements": [
            {"name": name, "unit": unit, "value": micros},
            {"name": "hits", "unit": "", "value": 7},
        ],
        "objectives": [name],
        "times": {compiling: 4000.0, "runtimes": [micros], "validation": 500.0},
        "timestamp": STAMP,
    }


def from_ktt(folder):
    results = [
        ktt_result({"MODE": "fast", "SCALE": "0.500000", "WG": size}, micros, "time", "", "compilation")
        for size, micros in (("32", 750.0), ("128", 250.0))
    ]
    metadata = {"autotuner": "KTT", "device": "Tesla T4", "timeunit": "microseconds"}
    return saved(
        folder / "ktt.json", json.dumps({"metadata": metadata, "results": results, "schema_version": "1.0.0"})
    )


def from_its_converter(folder):
    results = [
        ktt_result(
            {"MODE": "fast", "SCALE": 0.5, "WG": size},
            micros,
            "TotalDuration",
            "Microseconds",
            "compilation_time",
        )
        for size, micros in ((32, 750.0), (128, 250.0))
    ]
    return saved(folder / "script.json", json.dumps({"schema_version": "1.0.0", "results": results}))


@pytest.mark.parametrize(("make", "device"), [(from_ktt, "Tesla T4"), (from_its_converter, "")])
def test_ktt_results_have_a_winner_and_travel_in_milliseconds(make, device, tmp_path):
    [winner] = decisions(path := make(tmp_path))
    config = {"MODE": "fast", "SCALE": 0.5, "WG": 128}
    assert (winner.device, winner.config, winner.time_ms) == (device, config, 0.25)
    assert winner.taken == "2025-05-06T07:08:09.123Z"
    assert loaded(converted(path, "back.json", "t4")) == loaded(path)
    cache = converted(path, "cache.json", "kernel-tuner", "--kernel", "k", "--device", "Tesla T4")
    times = {"time": 0.25, "times": [0.25], "compile_time": 4, "verification_time": 0.5}
    assert loaded(cache)["cache"]["fast,0.5,128"] == config | times | {"hits": 7, "timestamp": STAMP}


@pytest.mark.parametrize("make", [from_ktt, from_its_converter])
@pytest.mark.parametrize("other_time", [0.125, 2.0])
def test_t4_files_in_two_units_merge_into_one(make, other_time, tmp_path):
    results = [ktt_result({"MODE": "fast", "SCALE": 0.5, "WG": 8}, other_time, "time", "", "compilation")]
    other = saved(tmp_path / "ms.json", json.dumps({"results": results, "metadata": {"timeunit": "ms"}}))
    out, names = tmp_path / "both.json", ("--device", "Tesla T4")
    assert tunewell("merge", make(tmp_path), other, "-o", out, *names).status == 0
    cache = loaded(converted(out, "cache.json", "kernel-tuner", "--kernel", "k"))["cache"].values()
    found = {each["WG"]: [each["time"], *each["times"], each["compile_time"]] for each in cache}
    assert found == {8: [other_time, other_time, 4000], 32: [0.75, 0.75, 4], 128: [0.25, 0.25, 4]}


@pytest.mark.parametrize(
    ("fields", "time_ms"),
    [
        ({"times": {"runtimes": [1, 2]}}, 1500),
        ({"objectives": ["lag"], "measurements": [{"name": "lag", "value": 4, "unit": "us"}]}, 0.004),
        ({"objectives": ["energy"], "measurements": [{"name": "energy", "value": 4, "unit": "J"}]}, None),
    ],
)
def test_a_t4_result_with_no_measurement_named_time(fields, time_ms, tmp_path):
    top = {
        "metadata": {"timeunit": "s"},
        "results": [{"configuration": {}, "invalidity": "correct"} | fields],
    }
    [each] = open_database(saved(tmp_path / "r.json", json.dumps(top))).measurements()
    assert each.time_ms == time_ms


def test_ktt_results_that_the_first_release_stored_without_a_time_are_written_as_they_were(tmp_path):
    path = from_its_converter(tmp_path)
    notes = {"t4_header": {"top": {"schema_version": "1.0.0"}}}
    records = [
        each._replace(time_ms=None, notes=notes | {"t4": each.notes["t4"], "position": at})
        for at, each in enumerate(open_database(path).measurements())
    ]
    source = written(tmp_path / "old.json", records)
    assert loaded(converted(source, "back.json", "t4")) == loaded(path)
    cache = converted(source, "cache.json", "kernel-tuner", "--kernel", "k", "--device", "d")
    assert [each["times"] for each in loaded(cache)["cache"].values()] == [[0.75], [0.25]]


def with_sixth_key(entry, strides=()):
    key, solution = entry
    return [key | {"problem": [each | {"dyn_strides": list(strides)} for each in key["problem"]]}, solution]


def test_a_migraphx_cache_that_outlived_an_upgrade_keeps_both_forms_of_a_shape(tmp_path):
    old, other = files.migraphx_entries(1)[0], files.migraphx_entries(1, seed=1)[0]
    top = [[MI300, [old, with_sixth_key(other), with_sixth_key(other, ["n"])]]]
    older, newer, symbolic = decisions(path := saved(tmp_path / "c.json", json.dumps(top)))
    assert older.problem == newer.problem and newer.problem["lens0"] == [1, 8, 64]
    assert list(symbolic.problem) == ["problem"]
    assert loaded(converted(path, "c.json", "migraphx")) == top
    ran = tunewell("merge", path, path, "-o", tmp_path / "m.json", "--on-conflict", "error")
    assert loaded(tmp_path / "m.json") == top and "1 entries have shapes without dyn_strides" in ran.err


def test_newer_shapes_that_the_first_release_stored_whole_are_written_as_they_were(tmp_path):
    key, solution = entry = with_sixth_key(files.migraphx_entries(1)[0])
    fields = {"problem": {"problem": key["problem"]}, "config": {"solution": solution}, "build": Build()}
    source = written(tmp_path / "a.json", [decided(kernel=key["name"], notes={"migraphx": {}}, **fields)])
    assert loaded(converted(source, "c.json", "migraphx"))[0][1] == [entry]


def test_the_legacy_layout_is_written_with_a_way_out_that_works(tmp_path):
    command = "convert", made("migraphx-legacy", tmp_path), tmp_path / "out.json", "--to", "migraphx"
    warning = tunewell(*command).err
    assert "current MIGraphX does not read" in warning
    assert tunewell(*command, "--device", warning.split()[-1].rstrip(".")).err == ""
    assert loaded(tmp_path / "out.json")[0][0] == MI300


def test_a_tunableop_file_is_written_under_the_names_that_pytorch_opens(tmp_path):
    source, out = made("tunableop", tmp_path), tmp_path / "out"
    assert "looks for r0.csv" in tunewell("merge", source, "-o", tmp_path / "r.csv").err
    saved(out / "r11.csv", files.tunableop(seed=1))
    ran = tunewell("merge", source, "-o", out / "r%d.csv")
    assert (ran.status, ran.err) == (0, "") and "r0.csv and 8 more" in ran.out
    found = {each.name: each.read_text() for each in out.iterdir()}
    assert found == {f"r{at}.csv": source.read_text() for at in [*range(8), 11]}
    saved(out / "r3.csv", "my notes")
    assert tunewell("merge", source, "-o", out / "r%d.csv").status == 2
    assert (out / "r3.csv").read_text() == "my notes"


@pytest.mark.parametrize("time", ["inf", "nan", "inf,BLAS_PARAMS: x"])
def test_a_tunableop_line_for_which_nothing_ran_is_no_winner(time, tmp_path):
    lines = files.tunableop(3).splitlines(keepends=True)
    sound = saved(tmp_path / "sound.csv", "".join(lines))
    lines[4] = lines[4].rsplit(",", 2)[0] + f",Default,{time}\n"
    path = saved(tmp_path / "r0.csv", "".join(lines))
    assert [each.status for each in open_database(path).measurements()] == ["ok", "launch_error", "ok"]
    assert "Default" not in tunewell("show", path).out
    assert converted(path, path.name, "tunableop").read_text() == path.read_text()
    assert tunewell("merge", path, sound, "-o", tmp_path / "m0.csv", "--on-conflict", "first").status == 0
    assert (tmp_path / "m0.csv").read_text() == sound.read_text()


def contents(root):
    return {path.relative_to(root): data for path, (_, data) in snapshot(root).items()}


def test_a_block_fp8_file_names_its_shape_and_device(tmp_path):
    path = saved(tmp_path / FP8_NAME, files.fused_moe())
    shape = {"N": 1536, "K": 7168, "dtype": "fp8_w8a8", "block_shape": [128, 128]}
    assert (decisions(path)[0].device, decisions(path)[0].problem) == ("NVIDIA_H200", {"M": 1} | shape)
    assert converted(path, FP8_NAME, "block-fp8").read_text() == path.read_text()


def test_block_fp8_files_merge_with_no_shape_lost(tmp_path):
    names = [
        FP8_NAME,
        FP8_NAME.replace("7168", "512").replace("8,1", "8, 1"),
        FP8_NAME.replace("H200", "B200"),
    ]
    paths = [saved(tmp_path / "in" / name, files.fused_moe(4, at)) for at, name in enumerate(names)]
    ran = tunewell("merge", *paths, "-o", tmp_path / "out", "--on-conflict", "error")
    assert (ran.status, ran.err) == (0, "") and "12 decisions" in ran.out and "block-fp8 format" in ran.out
    assert contents(tmp_path / "out") == contents(tmp_path / "in")
    assert "Name a folder" in tunewell("merge", *paths, "-o", tmp_path / "one.json").err
    saved(tmp_path / "in" / MOE_NAME, files.fused_moe())
    assert contents(converted(tmp_path / "in", "all", "fused-moe")) == contents(tmp_path / "in")


def test_our_own_decisions_get_a_block_fp8_name(tmp_path):
    config = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 128}
    problem = {"m": 4, "n": 1536, "k": 7168, "block_shape": [128, 128], "dtype": "fp8_w8a8"}
    source = written(tmp_path / "a.json", [decided(device="NVIDIA H200", problem=problem, config=config)])
    assert loaded(converted(source, "configs", "block-fp8") / FP8_NAME) == {"4": config}
