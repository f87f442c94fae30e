"""A miss in a program that configures no logging."""

import json

import pytest

SERVE = "from kernels import answer; say([answer(int(n)) for n in sys.argv[1:]])"


@pytest.fixture
def serve(project, primed):
    project.with_answer()
    return lambda *sizes, before="", **more: project.python(
        before + SERVE, *sizes, TUNEWELL_MODE="serve", **more
    )


def test_stderr_gets_one_short_line_and_that_log_can_still_be_tuned(project, serve):
    serve(9)  # It is in home, but not in the log.
    log = serve(3, 3, 5).err + serve(5).err
    assert [line.partition(": ")[2] for line in log.splitlines()] == [
        f"answer(n={n}) is not tuned; served: default. See `tunewell show --misses`." for n in (3, 5, 5)
    ]
    project.write("server.log", "".join(json.dumps({"log": line}) + "\n" for line in log.splitlines()))
    shown = project.tunewell("show", "--misses", "server.log", "--json").json
    assert [(each["problem"]["n"], each["times"]) for each in shown] == [(5, 2), (3, 1)]
    assert project.tunewell("show", "--misses", "server.log").out.count("kernels") == 1

    elsewhere = project.tunewell("show", "--misses", "server.log", TUNEWELL_HOME=project.folder / "other")
    assert "short notice for 2 of its misses" in elsewhere.err and "logging.basicConfig()" in elsewhere.err

    tuned = project.tunewell("tune", "--misses", "server.log", "--module", "kernels", "--json")
    assert sorted(each["problem"]["n"] for each in tuned.json) == [3, 5]


def test_the_whole_miss_is_logged_to_a_handler_and_where_home_cannot_keep_it(project, serve):
    project.write("file", "")
    configured = serve(3, before="import logging; logging.basicConfig(); ")
    homeless = serve(5, TUNEWELL_HOME=project.folder / "file" / "home")
    project.write("server.log", configured.err + homeless.err)
    shown = project.tunewell(
        "show", "--misses", "server.log", "--json", TUNEWELL_HOME=project.folder / "other"
    )
    assert ([each["arguments"] for each in shown.json], shown.err) == ([{"n": 3}, {"n": 5}], "")


def test_a_long_problem_is_cut_short(project):
    code = """
        source = tw.Python(lambda x, V: 0)
        kernel = tw.Kernel("k", source, space=tw.Space({"V": [0]}), key=["x"], mode="serve")
        kernel(tuple(range(300)))
    """
    [line] = project.python(code).err.splitlines()
    assert len(line) < 170 and "...) is not tuned" in line
