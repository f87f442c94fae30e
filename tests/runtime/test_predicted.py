"""The `predicted` rung, with a model that is really trained."""

import math
import shutil

import pytest

import tunewell as tw
from tunewell.backends import python
from tunewell.catalog.home import Home
from tunewell.cli.main import main
from tunewell.core.device import host_device

SPLITS = [1, 2, 4, 8, 16, 32, 64, 128]


def kernel(name="gemm", splits=SPLITS, where=(), key=("k",), **options):
    source = tw.Python(lambda k, other=0, *, split: 0)
    space = tw.Space({"split": splits}, where=where)
    return tw.Kernel(name, source, space=space, key=key, **{"mode": "serve", **options})


def answer(tunable, k=4000):
    decision = tunable.resolve(k)
    return decision.origin, decision.config["split"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The best split is about k / 256."""
    folder, rows = tmp_path_factory.mktemp("model"), ["device,problem.k,config.split,time_ms"]
    for step in range(60):
        k = round(256 * 2 ** (step * 7 / 60))
        for split in SPLITS:
            rows.append(f"{host_device().key},{k},{split},{1 + math.log2(k / split / 256) ** 2}")
    (folder / "gemm.csv").write_text("\n".join(rows))
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(folder / "gemm.csv"), "--kernel", "gemm", "-o", str(folder / "gemm.safetensors")])
    return folder / "gemm.safetensors"


def test_a_model_is_found_in_selectors_in_home_in_the_kernel_s_own_and_in_a_bundle(
    model, home, project, spent
):
    with tw.options(selectors=[model]):
        decision = kernel().resolve(4000)
    assert (decision.origin, decision.config, decision.path, decision.time_ms) == (
        "predicted",
        {"split": 16},
        model,
        None,
    )
    assert [answer(kernel()), answer(kernel(selectors=[model]), 1000)] == [("default", 1), ("predicted", 4)]
    (path := Home(home).selector_path("gemm")).parent.mkdir(parents=True)
    shutil.copy(model, path)
    assert (answer(kernel()), spent("trials")) == (("predicted", 16), 0)
    assert (
        "1 selector"
        in project.tunewell("bundle", model.with_name("gemm.csv"), "--kernel", "gemm", "-o", "out.zip").out
    )
    with tw.options(home=project.folder / "elsewhere", databases=[project.folder / "out.zip"]):
        assert answer(kernel()) == ("predicted", 16)


def test_f26_only_valid_configs_are_predicted_and_unseen_numbers_are_ranked_as_numbers(model):
    assert answer(kernel(selectors=[model], where="k % split == 0"), 4008) == ("predicted", 8)
    assert answer(kernel(selectors=[model], splits=[1, 24, 128]), 6000) == ("predicted", 24)


def test_it_abstains_far_from_what_it_saw_and_on_another_kernel(model):
    with tw.options(selectors=[model]):
        assert [answer(kernel(), 10**9), answer(kernel("other"))] == [("default", 1)] * 2


def test_its_ranking_starts_a_search(model):
    decision = kernel(selectors=[model], mode="tune", budget=3).resolve(4000)
    assert [each.config["split"] for each in decision.measurements][:2] == [16, 1]


def test_another_device_s_model_starts_a_search_but_is_not_served(model, monkeypatch):
    monkeypatch.setattr(python.HostWithTorch, "device", host_device()._replace(name="other", arch="aarch64"))
    assert answer(kernel(selectors=[model])) == ("default", 1)
    decision = kernel(selectors=[model], mode="tune", budget=3).resolve(4000)
    assert [each.config["split"] for each in decision.measurements][:2] == [16, 1]


@pytest.mark.parametrize("fault", ["cut", "foreign", "absent", "extra field"])
def test_a_model_that_cannot_be_used_costs_one_warning_and_the_next_rung_answers(model, tmp_path, fault):
    path = tmp_path / "model.safetensors"
    if fault != "absent":
        path.write_bytes(
            {"cut": model.read_bytes()[:-100], "foreign": b"text"}.get(fault, model.read_bytes())
        )
    served = kernel(selectors=[path], key=["k", "other"] if fault == "extra field" else ["k"])
    with pytest.warns(UserWarning, match="model.safetensors") as caught:
        assert [answer(served, k) for k in (4000, 5000)] == [("default", 1)] * 2
    assert len(caught) == 1
