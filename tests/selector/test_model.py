"""Inference, on a committed model of version 1."""

import copy
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from files.selector.simulated import BIG, CONFIGS, SMALL, SPLITS, problem, time_of
from hypothesis import given, settings
from hypothesis import strategies as st

from tunewell import Error, Selector
from tunewell.core.errors import FormatError, NewerFormat
from tunewell.selector import model_file
from tunewell.selector.model import Model
from tunewell.selector.model_file import Score

PATH = Path(__file__).parents[1] / "files" / "selector" / "v1.safetensors"
DATA = PATH.read_bytes()


@pytest.fixture
def selector():
    return Selector.load(PATH)


@pytest.fixture
def model():
    return Model.load(PATH)


def tiled(split, **others):
    return {"solver": "tiled", "split_k": split, "layout": "row major", "UNROLL": None, **others}


@pytest.mark.parametrize("device", [BIG, SMALL])
def test_it_picks_a_fast_solver_and_config(selector, device):
    earned = []
    for k in np.geomspace(40, 30_000, 30).round().tolist():
        times = [time_of(problem(k), each, device.key) for each in selector.rank(problem(k), CONFIGS, device)]
        earned.append(min(times) / times[0])
    assert np.mean(earned) > 0.97


def test_the_same_objects_come_back(selector):
    for candidates in (CONFIGS, copy.deepcopy(CONFIGS), CONFIGS[:1], []):
        assert sorted(map(id, selector.rank(problem(99), iter(candidates), BIG))) == sorted(
            map(id, candidates)
        )


def test_a_changed_candidate_is_scored_afresh(selector):
    candidates = [tiled(16), tiled(2)]
    assert selector.rank(problem(4096), candidates, BIG)[0] is candidates[0]
    candidates[0]["split_k"], candidates[1]["split_k"] = 2, 16
    assert selector.rank(problem(4096), candidates, BIG)[0] is candidates[1]


def test_an_unseen_number_is_ranked_by_its_neighbours(selector):
    def place_of_24(k):
        return selector.rank(problem(k), list(map(tiled, [*SPLITS, 24])), BIG).index(tiled(24))

    assert place_of_24(24 * 256) <= 2
    assert place_of_24(256) >= 4


def test_values_unlike_any_measured_come_last(selector):
    strange = [tiled(2**30), tiled(16, layout="blocked"), {"solver": "new", "DEPTH": 3}]
    ranked = selector.rank(problem(4096), [*strange, *map(tiled, SPLITS)], BIG)
    assert all(candidate in strange for candidate in ranked[-3:])


def test_cells_of_a_table_rank_as_their_values_do(model):
    cells = {"SOLVER": " tiled", "split_k": "16", "layout": "rowmajor", "UNROLL": "None"}
    candidates = model.prepare([tiled(16), *({**cells, "TILE": empty} for empty in ("", None, math.nan))])
    scores = candidates.scores({"K": "4096", "x": "[3, 64]", "x.dtype": "float32"}, BIG.key)
    np.testing.assert_allclose(
        scores, model.prepare([tiled(16)]).scores(problem(4096), BIG.key)[0], atol=1e-4
    )


def test_a_device_is_a_key_a_label_or_the_closest_known_one(selector):
    def ranked(device):
        return selector.rank(problem(4096), CONFIGS, device)

    assert ranked(BIG) == ranked(BIG.key) == ranked("A100") == ranked(BIG._replace(name="A30", units=56))
    assert ranked(BIG) != ranked("T4")
    assert len(ranked(None)) == len(CONFIGS)


def test_best_first_agrees_with_rank(selector, model):
    places = model.prepare(CONFIGS).best_first(problem(777), BIG.key)
    assert [CONFIGS[place] for place in places] == selector.rank(problem(777), CONFIGS, BIG)


@pytest.mark.parametrize(
    ("asked", "device", "reason"),
    [
        (problem(1000), BIG._replace(arch="sm_90").key, "not on cuda-a100-sm_90"),
        (problem(1000), "", "not on"),
        (problem(1000, "float16"), BIG.key, "x.dtype=float16 is far from what it saw (float32, float64)"),
        (problem(10**6), BIG.key, "k=1000000 is far"),
        (problem(0), BIG.key, "k=0 is far"),
        (problem(-1000), BIG.key, "k=-1000 is far"),
        (problem(math.inf), BIG.key, "k=inf is far"),
        (problem(10**400), BIG.key, "is far"),
        ({**problem(1000), "x": [3, 4096]}, BIG.key, "x[1]=4096 is far from what it saw (64)"),
        ({**problem(1000), "x": [3, 64, 1]}, BIG.key, "x=[3] is far"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_it_abstains_far_from_what_it_saw_but_still_ranks(selector, model, asked, device, reason):
    assert reason in model.abstains(asked, device)
    assert len(selector.rank(asked, CONFIGS, device)) == len(CONFIGS)


def test_it_answers_near_what_it_saw(model):
    assert model.kernel == "op"
    assert model.abstains(problem(50_000), BIG.key) is None
    assert model.abstains(problem(50), BIG._replace(name="PG506").key) is None


def test_it_abstains_only_where_it_lost_to_nearest():
    description, weights = model_file.from_bytes(DATA, "")
    description.devices[BIG.key].scores.update(model=Score(0.9, 0.5), nearest=Score(0.95, 0.5))
    model = Model.from_bytes(model_file.to_bytes(description, weights), "")
    assert "lost to `nearest`" in model.abstains(problem(1000), BIG.key)
    assert model.abstains(problem(1000), SMALL.key) is None


@pytest.mark.parametrize(
    ("asked", "candidates", "message"),
    [
        ({"x.dtype": "float32"}, CONFIGS, "lacks k"),
        ({**problem(1), "m": 2}, CONFIGS, "has m, which the model does not know"),
        (problem(math.nan), CONFIGS, "NaN for k"),
        (problem(1), [{"split_k": 2}], "lacks solver"),
        (problem(1), [tiled(2, warps=4)], "has warps"),
        (problem(1), [3], "A candidate is a config"),
        (problem(1), CONFIGS[0], "a list of candidates"),
        ([1], CONFIGS, "A problem is a dict"),
    ],
)
def test_bad_input_is_an_error(selector, asked, candidates, message):
    with pytest.raises(Error, match=message):
        selector.rank(asked, candidates, BIG)


def test_threads_get_their_own_answers(selector):
    def ranked(start):
        return selector.rank(problem(100 + 50 * start), CONFIGS[start % 20 :], BIG)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ranked, range(300))) == list(map(ranked, range(300)))


def test_inference_needs_no_torch():
    code = (
        "import sys, tunewell; "
        f"tunewell.Selector.load(sys.argv[1]).rank({problem(5)}, {CONFIGS}); "
        "assert not {'torch', 'scipy', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, PATH], check=True)


def test_the_file_is_plain_safetensors_and_is_read_whole():
    with safetensors.safe_open(PATH, "np") as file:
        described = json.loads(file.metadata()["model"])
    assert described["problem"]["constants"]["x[1]"] == 64
    assert described["parameters"]["split_k"] == SPLITS
    assert model_file.to_bytes(*model_file.from_bytes(DATA, "")) == DATA


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a safetensors file"),
        (b"\x80\x04\x95 a pickle", "not a safetensors file"),
        (DATA[:100], "cut short"),
        (DATA[:-2], "cut short"),
        (DATA + b"\0", "checksum"),
        (DATA.replace(b"float64", b"float16"), "checksum"),
        (safetensors.numpy.save({"weight": np.zeros(3)}), "not a tunewell selector"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named_with_its_cause(data, cause):
    with pytest.raises(FormatError, match=f"^bundle.zip/op: .*{cause}"):
        Model.from_bytes(data, "bundle.zip/op")


def test_a_newer_version_is_refused():
    with pytest.raises(NewerFormat, match="version 2"):
        Model.from_bytes(DATA.replace(b'"version":"1"', b'"version":"2"'), "")


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(FormatError, match=tmp_path.name):
            Selector.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda description, weights: weights.problem[0].weight.fill(math.nan),
        lambda description, weights: weights.problem.pop(0),
        lambda description, weights: description.problem.features.pop(),
        lambda description, weights: description.problem.tiling.append("unknown"),
        lambda description, weights: description.problem.required.append(3),
        lambda description, weights: description.devices.clear(),
    ],
)
def test_a_whole_file_that_makes_no_sense_is_refused(change):
    contents = model_file.from_bytes(DATA, "")
    change(*contents)
    with pytest.raises(FormatError):
        Model.from_bytes(model_file.to_bytes(*contents), "")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, len(DATA) - 1) | st.integers(0, 8 + int.from_bytes(DATA[:8], "little")))
def test_any_changed_byte_is_found(place):
    with pytest.raises(FormatError):
        Model.from_bytes(DATA[:place] + bytes([DATA[place] ^ 1]) + DATA[place + 1 :], "")
