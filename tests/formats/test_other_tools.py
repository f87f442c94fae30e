"""What is particular to each other tool's format, and what passes between them."""

import json
import sqlite3
import warnings
from pathlib import Path

import foreign_files as files
import pytest
from databases import content, decided, measured, seeded, snapshot, spelt, texts, tunewell, values, written
from foreign_files import MI300, MOE_NAME, RADEON, as_its_tool_reads, made, saved
from hypothesis import given

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.core.records import Build
from tunewell.formats import migraphx, tunableop
from tunewell.formats.export import Export
from tunewell.formats.input_file import InputFile


def decisions(path):
    return list(open_database(path).decisions())


def measurements(path):
    return list(open_database(path).measurements())


def loaded(path):
    return json.loads(path.read_text())


def through_a_database(path, to):
    between, back = path.parent / "between.db", path.parent / "back" / path.name
    assert tunewell("convert", path, between).status == 0
    assert tunewell("convert", between, back, "--to", to).status == 0
    return back


@pytest.mark.parametrize(("policy", "solution"), [("first", 1001), ("last", 1000), ("fastest", 1000)])
def test_migraphx_caches_merge_and_adopt_legacy_entries(policy, solution, tmp_path):
    a = saved(tmp_path / "a.json", files.migraphx_keyed(3, 1, [MI300]))
    b = saved(tmp_path / "b.json", files.migraphx_keyed(3, 0, [RADEON]))
    legacy, out = saved(tmp_path / "legacy.json", files.migraphx_legacy(3)), tmp_path / "out.json"
    command = "merge", a, b, legacy, "-o", out, "--legacy-device", "gfx942", "--on-conflict"
    assert tunewell(*command, "error").status == 1 and not out.exists()
    ran = tunewell(*command, policy)
    assert ran.status == 0 and ran.err.count("conflict:") == 3 and "warning" not in ran.err
    by_device = {device["gfx_name"]: (device, entries) for device, entries in loaded(out)}
    assert by_device["gfx1100"] == (RADEON, files.migraphx_entries(3))
    assert by_device["gfx942"] == (MI300, files.migraphx_entries(3, solution - 1000))
    assert len(json.loads(tunewell("show", out, "--device", "gfx942", "--json").out)) == 3


def test_a_migraphx_device_is_never_guessed(tmp_path):
    legacy, out = made("migraphx-legacy", tmp_path), tmp_path / "out.json"
    assert "match them to no GPU" in tunewell("merge", legacy, "-o", out, "--legacy-device", "gfx1100").err
    assert loaded(out)[0][0] == RADEON | {"cu_count": 0, "wavefront_size": 0}
    assert tunewell("merge", legacy, "-o", out, "--legacy-device", "gfx1100:cu=48:wave=32").err == ""
    assert loaded(out)[0][0] == RADEON
    two = saved(tmp_path / "two.json", files.migraphx_keyed(6, 0, [MI300, MI300 | {"cu_count": 80}]))
    assert len(decisions(two)) == 6
    assert "fits several" in tunewell("merge", legacy, two, "-o", out, "--legacy-device", "gfx942").err


def test_migraphx_keeps_odd_devices_and_drops_only_pending_marks(tmp_path):
    unknown = {"cu_count": 0, "device_name": "", "gfx_name": "", "wavefront_size": 0}
    entries = [[{"name": name, "problem": {"x": x}, "more": 1}, 0] for name, x in (("a", 2), ("b", 2.0))]
    top = [[unknown, entries], [MI300 | {"chiplets": 8}, entries], [MI300, entries]]
    pending = [{"name": "c", "problem": 1}, None]
    path = saved(tmp_path / "c.json", json.dumps([[device, [pending, *rest]] for device, rest in top]))
    ran = tunewell("validate", path)
    assert ran.status == 0 and "3 pending" in ran.err
    assert as_its_tool_reads(through_a_database(path, "migraphx")) == json.dumps(top, sort_keys=True)


@seeded
@given(problem=values, solution=values.filter(lambda each: each is not None))
def test_migraphx_values_are_opaque(problem, solution):
    for spelt_problem in problem, {"problem": problem}, {"lens0": problem}, [problem], f"a\t-m {problem}":
        top = [[{"name": "k", "problem": spelt_problem}, {"solution": solution}]]
        top.append([{"name": "l", "problem": spelt_problem}, solution])
        records = migraphx.read(InputFile(Path("c.json"), json.dumps(top).encode()))
        (data,) = migraphx.export(Export("migraphx", records, Path("c.json"))).values()
        assert json.dumps(json.loads(data), sort_keys=True) == json.dumps(top, sort_keys=True)


def test_a_migraphx_database_in_wal_mode_is_read_once_it_is_settled(tmp_path):
    path = made("migraphx-sqlite", tmp_path)
    connection = sqlite3.connect(path, isolation_level=None)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("UPDATE solutions SET solution = 'null' WHERE solution = '1000'")
    assert "unfinished" in tunewell("show", path).err
    connection.close()
    assert len(decisions(path)) == 5 and list(tmp_path.iterdir()) == [path]


def test_miopen_keys_and_records_in_every_form(tmp_path):
    path = saved(
        tmp_path / "gfx906_60.HIP.3_1_0.ufdb.txt",
        "3-8-9-1x1-4-8-9-2-0x0-1x1-1x1-0-NHWC-NCHW-NHWC-FP16FP16FP32-W_g2_ciFP8_coBF8="
        "miopenConvolutionBwdWeightsAlgoGEMM:Old,0.5,64,a,b;Zero:0,0,Algo;Unset:-1,0,Algo\n"
        "3-7-8-9-1x1x1-4-7-8-9-2-0x0x0-1x1x1-1x1x1-0-NCDHW-FP32-F=Zero:0,0,Algo\n",
    )
    (decision,) = decisions(path)
    assert (decision.device, decision.config, decision.time_ms) == ("gfx906_60", {"solver": "Old"}, 0.5)
    expected = {
        "layout": "NHWC-NCHW-NHWC",
        "groups": 2,
        "cast_in": "FP8",
        "cast_out": "BF8",
        "in_size": [8, 9],
    }
    assert decision.problem.items() >= expected.items()
    assert [each.time_ms for each in measurements(path)] == [0.5, None, None, None]
    assert measurements(path)[-1].problem["out_size"] == [7, 8, 9]


@pytest.mark.parametrize("policy", ["first", "last", "fastest"])
def test_eight_ranks_merge_into_one_tunableop_file(policy, tmp_path):
    ranks = [saved(tmp_path / f"rank{rank}.csv", files.tunableop(6, rank)) for rank in range(8)]
    out = tmp_path / "all.csv"
    assert tunewell("merge", *ranks, "-o", out, "--on-conflict", "error").status == 1
    assert tunewell("merge", *ranks, "-o", out, "--on-conflict", policy).status == 0
    lines = [each.read_text().splitlines() for each in ranks]
    fastest = [min(rivals, key=lambda line: line.rpartition(",")[2]) for rivals in zip(*lines, strict=True)]
    assert out.read_text().splitlines() == {"first": lines[0], "last": lines[-1], "fastest": fastest}[policy]


def test_validators_are_never_mixed(tmp_path):
    old = saved(tmp_path / "old.csv", files.tunableop())
    new = saved(tmp_path / "new.csv", files.tunableop(seed=1, PT_VERSION="2.6.0"))
    out, both = tmp_path / "out.csv", tmp_path / "both.db"
    assert "kept apart" in tunewell("merge", old, new, "-o", both).err and len(decisions(both)) == 12
    for ran in tunewell("merge", old, new, "-o", out), tunewell("convert", both, out, "--to", "tunableop"):
        assert ran.status == 2 and "PT_VERSION is 2." in ran.err and not out.exists()
    joined = saved(tmp_path / "joined.csv", old.read_text() + new.read_text())
    assert "line 10: the validator PT_VERSION" in tunewell("validate", joined).err


def test_tunableop_keeps_what_it_does_not_understand(tmp_path):
    text = (
        "Validator,PT_VERSION,2.8.0\n"
        "ScaledGemmTunableOp_Float8_TN,tn_8_9_16_ld_16_16_8_rw_0_bias_None,Default\n"
        "GemmTunableOp_float_NT,nt_1_2_3,Gemm_Rocblas_-9,12,BLAS_PARAMS: - { op: mm, alpha: -1.0 }\n"
        "GemmTunableOp_float_NT,tn_1_2_3,Default,0\n"
        "MyOp,007x8,Fast,1e-05\n"
    )
    path = saved(tmp_path / "r.csv", text)
    assert [each.time_ms for each in decisions(path)] == [None, 12, None, 1e-5]
    assert through_a_database(path, "tunableop").read_text() == text
    repeated = saved(tmp_path / "again.csv", text + "MyOp,007x8,Faster,1e-06\n")
    assert decisions(repeated) == decisions(path) and "first wins" in tunewell("validate", repeated).err


@pytest.mark.parametrize(
    "resave",
    [
        lambda rows: [",".join(row + [""] * (4 - len(row))) for row in [*rows, []]],
        lambda rows: [",".join(f'"{cell}"' for cell in row) for row in rows],
        lambda rows: [";".join(row[:3] + [cell.replace(".", ",") for cell in row[3:]]) for row in rows],
        lambda rows: ["Results", "operator\tshape\tsolution\ttime", *map("\t".join, rows)],
        lambda rows: list(map(", ".join, rows)),
    ],
)
def test_tunableop_from_a_spreadsheet(resave, tmp_path):
    path = made("tunableop", tmp_path)
    rows = [line.split(",") for line in path.read_text().splitlines()]
    assert content(saved(tmp_path / "resaved.csv", "\r\n".join(resave(rows)))) == content(path)


@seeded
@given(solution=texts, version=texts)
def test_tunableop_text_is_harmless_and_unchanged_or_refused(solution, version):
    record = decided(kernel="Op", device="", problem={"parameters": "p"}, config={"solution": solution})
    records = list(tunableop.validated([record], {"PT_VERSION": version}))
    try:
        (data,) = tunableop.export(Export("tunableop", records, Path("out.csv"))).values()
    except tw.Error as error:
        assert "formula" in str(error) or "a time in place" in str(error)
        return
    for cell in data.decode().replace("\n", ",").split(","):
        assert not cell.strip().startswith(("=", "+", "-", "@", '"')) or float(cell) < 1e99
    back = list(tunableop.read(InputFile(Path("out.csv"), data)))[-1]
    assert back.config == record.config and back.notes.items() >= records[0].notes.items()


def test_tunableop_from_a_table_needs_validators(tmp_path):
    rows = "kernel,problem.m,problem.n,problem.k,config.solution,time_ms\nGemmTunableOp_Half_NT,1,2,3,S,0.5\n"
    command = "convert", saved(tmp_path / "t.csv", rows), tmp_path / "out.csv", "--to", "tunableop"
    assert "--validator NAME=VALUE" in tunewell(*command).err
    assert tunewell(*command, "--validator", "PT_VERSION=2.5.0").status == 0
    assert command[2].read_text() == "Validator,PT_VERSION,2.5.0\nGemmTunableOp_Half_NT,nt_1_2_3,S,0.5\n"


def test_a_killed_kernel_tuner_run_is_read_wherever_it_stopped(tmp_path):
    text = files.kernel_tuner(3)
    first = text.index('"cache": {') + len('"cache": {')
    for end in [first, *range(first + 1, len(text) - 3, 97), len(text) - 3]:
        path = saved(tmp_path / "cache.json", text[:end])
        found = json.loads(tunewell("validate", path, "--json").out)
        assert found["measurements"] == text[first:end].count("}")
        assert found["valid"] == text[:end].rstrip().endswith(("{", "}", "},"))


def test_kernel_tuner_failures_metrics_and_unknown_fields(tmp_path):
    cache = {
        "(1, 2)": {"t": [1, 2], "time": 2, "GB/s": float("nan"), "energy": {"J": [1e999]}},
        "1": {"t": 1, "__error__": "CompilationFailedConfig"},
        "2": {"t": 2, "GB/s": "RuntimeFailedConfig"},
        "3": {"t": 3, "time": "InvalidConfig"},
        "4": {"t": 4, "time": 0.0},
    }
    top = {"device_name": "d", "kernel_name": "k", "problem_size": "callable", "tune_params_keys": ["t"]}
    top |= {"tune_params": {"t": [4, 3, 2, 1, [1, 2], 9]}, "objective": "GB/s", "mine": [1], "cache": cache}
    path = saved(tmp_path / "cache.json", json.dumps(top))
    outcomes = [each.time_ms or each.status for each in measurements(path)]
    assert outcomes == [2, "compile_error", "launch_error", "compile_error", "ok"]
    back = through_a_database(path, "kernel-tuner")
    assert as_its_tool_reads(back) == as_its_tool_reads(path)
    assert back.read_text().endswith("}}\n}") and list(loaded(back))[-1] == "cache"
    repeated = saved(tmp_path / "twice.json", json.dumps(top).replace('"4": {', '"3": {'))
    assert '"3": is given more than once' in tunewell("validate", repeated).err


def native_search(path):
    records = [
        measured(config={"B": b, "A": a}, time_ms=b + a / 10, run="r") for b in (1, 2, 3) for a in (4, 5)
    ]
    records[0] = records[0]._replace(status="wrong_result", time_ms=None)
    return written(path, [*records, decided(config={"B": 1, "A": 5}, time_ms=1.5)])


@pytest.mark.parametrize("origin", ["native", "kernel-tuner", "t4"])
def test_kernel_tuner_replays_our_cache(origin, tmp_path):
    kernel_tuner = pytest.importorskip("kernel_tuner")
    source = native_search(tmp_path / "n.db") if origin == "native" else made(origin, tmp_path)
    cache, names = tmp_path / "out.json", ("--kernel", "k", "--device", "d") * (origin == "t4")
    assert tunewell("convert", source, cache, "--to", "kernel-tuner", *names).status == 0
    top = loaded(cache)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results, _ = kernel_tuner.tune_kernel(
            *(
                top["kernel_name"],
                "__global__ void k() {}",
                top.get("problem_size", 1),
                [],
                top["tune_params"],
            ),
            cache=str(cache),
            simulation_mode=True,
            strategy="brute_force",
            quiet=True,
        )
    times = sorted(each["time"] for each in results if "__error__" not in each)
    assert len(results) == len(measurements(source))
    assert times == sorted(each.time_ms for each in measurements(source) if each.time_ms)
    kernel_tuner.util.read_cache(str(cache), open_cache=True)  # As a tuner does before it appends.
    assert len(measurements(cache)) == len(results)


@pytest.mark.parametrize("origin", ["native", "kernel-tuner", "t4", "triton"])
def test_our_t4_passes_the_schema(origin, tmp_path):
    kernel_tuner, jsonschema = map(pytest.importorskip, ("kernel_tuner", "jsonschema"))
    source = native_search(tmp_path / "n.db") if origin == "native" else made(origin, tmp_path)
    assert tunewell("convert", source, tmp_path / "out.json", "--to", "t4").status == 0
    schema = Path(kernel_tuner.__file__).parent / "schema" / "T4" / "1.0.0" / "results-schema.json"
    jsonschema.validate(loaded(tmp_path / "out.json"), loaded(schema))

    def outcomes(path):
        return sorted(repr((sorted(each.config.items()), *each[5:7])) for each in measurements(path))

    assert outcomes(tmp_path / "out.json") == outcomes(source)


def test_t4_units_order_and_versions(tmp_path):
    top = json.loads(files.t4(3))
    top["metadata"] = {"timeunit": "seconds", "lab": "x"}
    top["results"].reverse()
    for result, unit in zip(top["results"], ["", "us", "ms"], strict=True):
        result["measurements"][0] |= {"value": 2, "unit": unit}
    path = saved(tmp_path / "r.json", json.dumps(top))
    assert [each.time_ms for each in measurements(path)] == [2000, 0.002, 2]
    back = through_a_database(path, "t4")
    assert loaded(back) == top and list(loaded(back)["results"][0]["configuration"]) == files.PARAMETERS
    newer = saved(tmp_path / "new.json", json.dumps(top | {"schema_version": "2.0.0"}))
    assert "Upgrade" in tunewell("convert", path, newer, "--to", "t4").err


@pytest.mark.parametrize("kind", ["kernel-tuner", "t4"])
def test_a_run_merged_with_its_continuation_is_the_longer_one(kind, tmp_path):
    short, long = made(kind, tmp_path / "a", 4), made(kind, tmp_path / "b", 12)
    assert tunewell("merge", short, long, "-o", tmp_path / "out.json").status == 0
    assert loaded(tmp_path / "out.json") == loaded(long)


def test_a_writer_says_what_is_missing_or_lost(tmp_path):
    source, out = native_search(tmp_path / "n.db"), tmp_path / "out.json"
    for to, cause in ("fused-moe", "BLOCK_SIZE_M"), ("tunableop", "one solution"):
        ran = tunewell("convert", source, out, "--to", to)
        assert ran.status == 2 and cause in ran.err and not out.exists()
    assert (
        "Give --kernel and --device"
        in tunewell("convert", made("t4", tmp_path), out, "--to", "kernel-tuner").err
    )
    for to, losses in (
        ("kernel-tuner", ["build, run", "no status wrong_result", "problem_size holds n", "time limit"]),
        ("t4", ["kernel, problem"]),
        ("migraphx", ["measurements: 6 left out", "times: 1 left out", "no GPU"]),
    ):
        ran = tunewell("convert", source, out, "--to", to)
        assert ran.status == 0 and all(loss in ran.err for loss in losses), ran.err
        assert "compile_time" not in out.read_text()


def test_many_searches_need_a_folder(tmp_path):
    source = made("miopen", tmp_path)
    assert "there are 6" in tunewell("convert", source, tmp_path / "out.json", "--to", "t4").err
    assert tunewell("convert", source, tmp_path / "out", "--to", "t4").status == 0
    assert [len(measurements(each)) for each in (tmp_path / "out").iterdir()] == [3] * 6


def test_a_folder_of_moe_configs_comes_back_whole(tmp_path):
    names = [
        MOE_NAME,
        MOE_NAME.replace(", ", ","),
        f"triton_3_4_0/{MOE_NAME}",
        "E=1,N=2,device_name=X_down.json",
    ]
    for seed, name in enumerate(names):
        saved(tmp_path / "in" / name, files.fused_moe(4, seed))
    saved(tmp_path / "in" / "E=1,N=2,device_name=X.json", files.fused_moe(2, 9).replace('"1"', '"17"'))
    saved(tmp_path / "out" / "README", "stays")
    assert tunewell("convert", tmp_path / "in", tmp_path / "all.json").status == 0
    assert tunewell("convert", tmp_path / "all.json", tmp_path / "out", "--to", "fused-moe").status == 0

    def tree(root):
        return {path.relative_to(root): data for path, (_, data) in snapshot(root).items()}

    assert tree(tmp_path / "out") == tree(tmp_path / "in") | {Path("README"): b"stays"}
    assert "Name a folder" in tunewell("merge", tmp_path / "in", "-o", tmp_path / "one.json").err


def test_moe_configs_from_native_records_get_their_name_and_stay_in_the_folder(tmp_path):
    config = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64}
    good = decided(
        device="NVIDIA H20", problem={"m": 4, "E": 8, "N": 9, "block_shape": [1, 2]}, config=config
    )
    astray = [good._replace(device="../x"), good._replace(space="", notes={"fused_moe": {"folder": "../up"}})]
    source = written(tmp_path / "n.db", [good, *astray])
    ran = tunewell("convert", source, tmp_path / "out", "--to", "fused-moe")
    assert "makes no file name: 2 left out" in ran.err
    (path,) = tmp_path.rglob("*.json")
    assert path == tmp_path / "out" / "E=8,N=9,device_name=NVIDIA_H20,block_shape=[1,2].json"
    assert loaded(path) == {"4": config}
    assert f"name it {path.name}" in tunewell("convert", path, tmp_path / "x.json", "--to", "fused-moe").err


def test_triton_keys_are_numbers_and_failures_never_win(tmp_path):
    path = made("triton", tmp_path)
    (decision,) = decisions(path)
    assert decision[:3] == ("matmul", "", Build())
    assert decision.problem == {"key0": 64, "key1": 512, "dtype0": "float16", "dtype1": "float32"}
    top = loaded(path)
    failed = saved(
        tmp_path / "f.autotune.json", json.dumps(top | {"configs_timings": top["configs_timings"][2:3]})
    )
    assert not spelt(decisions(failed)) and [each.status for each in measurements(failed)] == ["launch_error"]
