"""The rules file, and what it does to our own kernels. tests/autotune has the same for Triton's."""

import contextlib
import json

import numpy as np
import pytest
from fake_clock import spend
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from projects import ones, pacer, saxpy

import tunewell as tw
from tunewell.core.errors import RulesError
from tunewell.core.rules import Rule, read_rules


@pytest.fixture
def rules(tmp_path):
    def write(text):
        (path := tmp_path / "rules.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        tw.configure(rules=path)
        return path

    return write


def test_entries_add_up_and_a_later_one_wins(rules, spent):
    kernel = pacer(budget=1)
    rules('[kernels."*"]\nbudget = 3\nbucket = { n = "pow2" }\n[kernels."pa?ed"]\nbudget = 2')
    assert [kernel(n) for n in (5, 7, 8)] == [5, 7, 8]
    assert (spent("searches"), spent("trials")) == (1, 2)


def test_the_application_outranks_a_rule(rules, spent):
    rules('[kernels.paced]\nmode = "strict"')
    with pytest.raises(tw.NotTuned):
        pacer()(1)
    with tw.options(mode="tune"):
        assert pacer()(1) == 1 and spent("searches") == 1


@pytest.mark.usefixtures("primed")
def test_a_pin_runs_with_no_search_until_the_rules_are_taken_away(rules, spent):
    kernel, path = saxpy(), rules("[kernels.saxpy]\nconfig = { BLOCK = 8 }")
    kernel(64, 2.0, ones(), y := ones())
    decision = kernel.resolve(64, 2.0, ones(), y)
    assert (decision.config, decision.origin, decision.path) == ({"BLOCK": 8}, "pinned", path)
    assert "set by the rules file" in str(decision) and (y == 3).all() and not spent("trials")
    tw.configure(rules=None)
    assert kernel.resolve(64, 2.0, ones(), y).origin == "tuned"


def test_a_pin_picks_an_ops_solver(rules):
    rules('[kernels.both]\nconfig = { solver = "second" }')
    op = tw.Op("both", [pacer(name="first"), pacer((5, 2), name="second")])
    assert op(3) == 3 and op.resolve(3).config == {"solver": "second", "COST": 5}


@pytest.mark.parametrize("reproducible", [False, True])
def test_scratch_is_restored_but_not_compared(rules, reproducible):
    def doubled(x, out, work, *, STEP):
        spend(1 / STEP)
        work += STEP
        out[:] = 2 * x

    rules('[kernels.doubled]\nscratch = ["work"]')
    kernel = tw.Kernel(
        "doubled", tw.Python(doubled), space=tw.Space({"STEP": [1, 4]}), reproducible=reproducible
    )
    kernel(ones(), out := np.zeros(64, np.float32), work := np.zeros(1))
    assert (out == 2).all() and work[0] == 4


def test_a_path_is_taken_from_the_files_folder(rules, tmp_path, monkeypatch):
    rules('[kernels.paced]\nstore = "kept.json"')
    monkeypatch.chdir("/")
    assert pacer().resolve(1).path == tmp_path / "kept.json"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[kernels.paced]\nbugdet = 2",
            r'\[kernels."paced"\]: there is no field .bugdet.. Did you mean .budget',
        ),
        ("[kernels.my.kernel]\nbudget = 2", "A pattern with dots needs quotes"),
        ("[kernels.train.scale]\nbudget = 2", "A pattern with dots needs quotes"),
        ("[kernels.paced]\nspace = { num_warps = [2, 3] }", "a power of two, not 3"),
        ('[kernels.paced]\nconfig = { num_warps = "4" }', "a power of two, not '4'"),
        ("budget = 2", "has 'budget' outside any entry"),
        ("[kernels]\npaced = 2", "'paced', which is no entry"),
        ("[kernels.paced]\nbudget = 0", "`budget` must be a number of configs"),
        ('[kernels.paced]\nbucket = { n = "os.system" }', "`bucket` must be a table such as"),
        ("[kernels.paced]\nspace = { a = [] }", "1 to 4,096 configs"),
        ("[kernels.paced]\nspace = { a = [1] }\nconfig = { a = 1 }", "has both"),
        ('[kernels.paced]\nrules = "other.toml"', "no field 'rules'"),
        ('[kernels.paced]\nkey = ["m"]', "'m', which is no argument of paced"),
        ("[kernels.paced]\nconfig = { COTS = 1 }", "no parameter of paced. Did you mean 'COST'"),
        ("[kernels.paced]\n\nbudget 2", r"is not TOML: .*line 3"),
        pytest.param("a = " + "[" * 5000, "nested too deep", id="deep"),
        pytest.param("#" * (1 << 20 | 1), "over the limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_an_error_before_any_trial(rules, spent, text, message):
    with pytest.raises(tw.Error, match=f"rules.toml: .*{message}"):
        rules(text)
        pacer()(1)
    assert not spent("trials")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor(rules, encoding):
    path = rules("[kernels.paced]\r\nbudget = 2\r\n".encode(encoding))
    assert read_rules(path).entries == {"paced": {"options": {"budget": 2}}}


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(name)} = {_toml(each)}" for name, each in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


_WORDS = st.sampled_from(["n", "COST", "pow2", "all", "", "~", "x.json"])
_VALUES = st.recursive(
    _WORDS | st.booleans() | st.integers(-2, 9) | st.floats(-1, 1e30),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=2),
    max_leaves=4,
)
_FIELDS = st.sampled_from([*Rule._fields, "budget", "store", "databases", "mode", "seconds", "cache_limit"])


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(_FIELDS, _VALUES, max_size=2))
def test_any_entry_is_either_refused_by_name_or_gives_a_rule(rules, entry):
    kernel = pacer()
    with contextlib.ExitStack() as refusal:
        refusal.push(lambda _, error, __: isinstance(error, RulesError) and '[kernels."paced"]' in str(error))
        path = rules(f"kernels.paced = {_toml(entry)}")
        kernel._follow_rules()
        assert kernel._rules is read_rules(path) and kernel._declaration.name == "paced"
