"""The fake clock and the skipping of tests, on which the other tests rely."""

import importlib.util

import fake_clock
import pytest
import tools

TIMED = """
    from fake_clock import TAKES, spend
    def python(*, MS):
        time.sleep(0.002 / MS)
        spend(MS)
    sources = tw.Python(python), tw.C(TAKES + "void k(void) { takes(MS); }"), tw.Python(lambda MS: None)
    kernels = [tw.Kernel("k", source, space=tw.Space({"MS": [7, 3]})) for source in sources]
    say([[each.time_ms for each in kernel.tune().measurements] for kernel in kernels])
"""


def test_in_a_child_process_a_kernel_takes_what_it_says(project, primed):
    assert project.python(TIMED)["value"] == [pytest.approx([7, 3])] * 2 + [[fake_clock.SILENT_MS] * 2]


@pytest.mark.parametrize("name", fake_clock.PATCHES)
def test_the_clock_patches_no_module_that_has_moved(name):
    assert importlib.util.find_spec(name)


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_a_missing_tool_is_named_with_its_remedy_and_fails_in_ci(monkeypatch, required, outcome):
    monkeypatch.setattr(tools, "has", lambda tool: tool != "clang-22")
    monkeypatch.setenv("REQUIRE_TOOLS", required)
    with pytest.raises(
        (pytest.skip.Exception, pytest.fail.Exception), match="install clang-22 lld-22"
    ) as end:
        tools.need("g++", "clang-22")
    assert end.type is outcome.Exception
