"""Adoption and its options reach a program's children, however they are started."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from projects import finish

import tunewell.startup

FAMILY = """
import concurrent.futures, json, multiprocessing, os, subprocess, sys

def state():
    from triton.runtime.autotuner import Autotuner
    from tunewell.core.options import current_options
    return [Autotuner.run.__module__, current_options().mode, current_options().budget]

def in_child(method):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(state).result()

if __name__ == "__main__":
    if sys.argv[1] == "child":
        print(json.dumps(state()))
        sys.exit()
    import tunewell as tw
    if sys.argv[1] == "adopt":
        in_child("forkserver")  # The server keeps the environment of this moment.
        tw.configure(mode="strict")
        import tunewell.triton
        tunewell.triton.adopt()
    tw.configure(budget=7)
    states = {method: in_child(method) for method in ("fork", "spawn", "forkserver")}
    line = f"cd / && {sys.executable} {__file__} child"
    states["shell"] = json.loads(subprocess.check_output(line, shell=True))
    print(json.dumps(states))
"""


@pytest.mark.parametrize("way", ["run", "adopt"])
def test_every_kind_of_child_is_adopted_and_has_the_parents_options(project, way):
    project.write("family.py", FAMILY)
    before = ["-m", "tunewell", "run", "--mode", "strict", sys.executable] if way == "run" else []
    ran = finish(project._start([*before, "family.py", way], {}))
    assert ran.status == 0, ran.err
    expected = ["tunewell.triton.adoption", "strict", 7]
    assert ran.json == dict.fromkeys(["fork", "spawn", "forkserver", "shell"], expected)


def test_a_process_without_triton_imports_next_to_nothing_and_keeps_its_own_sitecustomize(project):
    project.write("own/sitecustomize.py", "NAME = 'own'")
    code = (
        "import json, sys, sitecustomize; print(json.dumps([sitecustomize.NAME, sys.path, [*sys.modules]]))"
    )
    own = {"PYTHONPATH": project.folder / "own"}
    name, path, modules = project.tunewell("run", sys.executable, "-c", code, **own).json
    _, usual_path, usual_modules = finish(project._start(["-c", code], own)).json
    assert name == "own" and path == usual_path
    assert all(
        each.startswith(("tunewell", "importlib", "warnings")) for each in {*modules} - {*usual_modules}
    )
    assert "tunewell.core.options" not in modules


def test_the_installed_pth_file_reaches_a_python_that_ignores_its_path(project):
    folder = Path(tunewell.startup.__file__).parent
    code = (
        f"import site, sys; sys.path.insert(0, {str(folder.parents[1])!r}); "
        f"site.addsitedir({str(folder)!r}); print(int('tunewell.startup.hook' in sys.modules))"
    )
    command = [sys.executable, "-I", "-S", "-c", code]
    assert project.tunewell("run", *command).json == 1
    assert json.loads(subprocess.check_output(command, env=os.environ)) == 0
