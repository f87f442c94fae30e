"""Trials leave the caller's things alone, different problems have different keys, and nothing leaks."""

import functools
import logging
import threading
import traceback
import zipfile

import numpy as np
import pytest
import torch
from projects import statuses

import tunewell as tw

TWO = tw.Space({"B": [1, 2]})


def kernel(function, outputs=None, **keywords):
    return tw.Kernel("k", tw.Python(function, outputs=outputs), space=TWO, **keywords)


class State:
    def __init__(self):
        self.weights, self.steps, self.me, self.log = np.arange(4.0), 0, self, logging.getLogger("app")


@pytest.mark.parametrize("outputs", [None, ["state"]])
def test_an_object_is_changed_once_and_its_contents_are_checked(outputs):
    def step(state, *, B):
        state.weights += B
        state.steps += 1

    tuned = kernel(step, outputs)
    tuned(state := State())
    assert (state.weights.tolist(), state.steps) == ([1, 2, 3, 4], 1)
    assert statuses(tuned.resolve(state), "B") == {1: "ok", 2: "wrong_result"}


def test_a_module_keeps_its_parameters_buffers_and_gradients():
    def step(model, x, *, B):
        assert isinstance(model[0].weight, torch.nn.Parameter)
        model(x).square().sum().backward()

    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    before = {name: each.clone() for name, each in model.state_dict().items()}
    assert set(statuses(kernel(step).resolve(model, torch.randn(5, 3)), "B").values()) == {"ok"}
    torch.testing.assert_close(model.state_dict(), before)
    assert model[0].weight.grad is None


@pytest.mark.parametrize("outputs", [None, []])
def test_a_random_generator_draws_once(outputs):
    drawn = kernel(lambda generator, B: generator.random(), outputs, check=False)(np.random.default_rng(5))
    assert drawn == np.random.default_rng(5).random()


@pytest.mark.parametrize(
    "make", [iter, lambda items: [(each for each in items)], lambda items: {"k": iter(items)}]
)
def test_an_iterator_is_refused_before_anything_runs(make):
    with pytest.raises(tw.ArgumentError, match="iterator"):
        kernel(lambda items, B: pytest.fail("it ran"))(make([1, 2]))


def test_what_cannot_be_copied_is_refused_unless_it_is_only_read():
    with pytest.raises(tw.ArgumentError, match=r"lock cannot be copied.*outputs="):
        kernel(lambda lock, B: 1)(threading.Lock())
    assert kernel(lambda lock, B: 1, outputs=[])(threading.Lock()) == 1


def test_lambdas_closures_and_partials_in_the_key_are_told_apart(spent):
    def times(factor):
        return lambda v: v * factor

    functions = (
        lambda v: v + 1,
        lambda v: v - 1,
        times(2),
        times(3),
        functools.partial(pow, 2),
        functools.partial(pow, 3),
    )
    for expected in len(functions), 0:
        tuned = kernel(lambda f, v, B: f(v), key=["f"])
        assert [tuned(each, 5) for each in functions] == [6, 4, 10, 15, 32, 243]
        assert spent("searches") == expected


@pytest.mark.parametrize("holder", [tuple, list])
def test_dtypes_inside_a_container_are_part_of_the_problem(holder, spent):
    tuned = kernel(lambda arrays, B: arrays[0] + arrays[1])
    for dtypes in 2 * [("f4", "f4"), ("f8", "f8"), ("f4", "f8"), ("f8", "f4")]:
        tuned(holder(np.arange(5, dtype=each) for each in dtypes))
    assert spent("searches") == 4


def test_autocast_is_part_of_the_problem_and_of_a_miss(project, spent):
    tuned, x = kernel(lambda x, B: x @ x), torch.randn(4, 4)
    for dtype in 2 * [None, torch.bfloat16, torch.float16]:
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            assert tuned(x).dtype == (dtype or x.dtype)
    assert spent("searches") == 3
    declared = "tw.Kernel('m', tw.Python(lambda x, B: x @ x), space=tw.Space({'B': [1]}))"
    project.write("app.py", f"import tunewell as tw\nk = {declared}")
    call = "import torch, app\nwith torch.autocast('cpu'): say(app.k.resolve(torch.rand(4, 4)).origin)"
    assert project.python(call, TUNEWELL_MODE="serve")["value"] == "default"
    assert project.tunewell("tune", "--misses", project.home, "--module", "app").status == 0
    assert project.python(call, TUNEWELL_MODE="strict")["value"] == "stored"


@pytest.mark.parametrize("batches", [(2, 1, 5), (1, 2, 5)])
@pytest.mark.parametrize("axes", [(0, 3, 1, 2), (1, 0, 2, 3), (0, 1, 2, 3)])
def test_one_layout_has_one_key_whatever_the_batch(batches, axes, spent):
    tuned = kernel(lambda x, B: x * 2)
    for batch in batches:
        shape = [0] * 4
        for axis, length in zip(axes, (batch, 3, 4, 5), strict=True):
            shape[axis] = length
        tuned(torch.randn(shape).permute(axes))
    assert spent("searches") == 1


def test_a_batch_of_one_that_is_contiguous_by_chance_finds_the_contiguous_decision(spent):
    tuned = kernel(lambda x, B: x * 2)
    for batch in 2, 1:
        tuned(torch.randn(3, batch, 8).transpose(0, 1).contiguous())
    assert spent("searches") == 1


@pytest.mark.parametrize(
    ("death", "deaths"), [("ctypes.string_at(0)", 1), ("os.abort()", 1), ("os._exit(3)", 2)]
)
def test_a_candidate_that_kills_the_process_is_not_tried_by_every_start(project, death, deaths):
    code = f"""
        import ctypes
        def f(n, *, B):
            if B == 2: {death}
        kernel = tw.Kernel("f", tw.Python(f), space=tw.Space({{"B": [1, 2, 3]}}), key=["n"])
        say([[each.status for each in kernel.resolve(n).measurements].count("crash") for n in (1, 2)])
    """
    assert all(project.python(code).status for _ in range(deaths))
    assert project.python(code)["value"] == [1, 1]


def test_the_callers_text_and_data_are_never_written_down(project, home, caplog, recwarn):
    secret = "made-up-token"

    def function(n, x, token, *, B):
        if B == 3:
            raise KeyError(token)
        return {token: x + (B == 2 or (B == 4 and n % 2)), "text": token * (1 + (B == 5))}

    space = tw.Space({"B": range(1, 6)}, default={"B": 1})
    reference = lambda n, x, token: {"return": function(n, x, token, B=1)}  # noqa: E731
    tuned, x = (
        tw.Kernel("k", tw.Python(function), space=space, key=["n"], reference=reference),
        np.full(3, 987654.0),
    )
    reasons = {each.config["B"]: each.reason for each in tuned.resolve(4, x, secret).measurements}
    assert "987654" in reasons[2] and secret in reasons[3]
    with tw.options(mode="serve"):
        tuned(5, x, secret)
    assert project.tunewell("bundle", "-o", "all.zip").status == 0
    written = [each.read_bytes() for each in home.rglob("*") if each.is_file()]
    written += [zipfile.ZipFile(project.folder / "all.zip").read("database.json"), caplog.text.encode()]
    written += [str(each.message).encode() for each in recwarn]
    assert b"KeyError" in b"".join(written)
    assert not [each for each in written if secret.encode() in each or b"987654." in each]


def test_a_tuning_error_keeps_the_failing_codes_traceback():
    def deep_in_a_library(*, B):
        return {}[B]

    with pytest.raises(tw.TuningError) as raised:
        kernel(deep_in_a_library)()
    assert "in deep_in_a_library" in "".join(traceback.format_exception(raised.value))
