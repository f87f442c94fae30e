"""Every public name, argument, flag and option is a promise. `python tests/test_surface.py` lists them."""

import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import typer.main

import tunewell as tw
from tunewell.cli.main import VERBS, _application
from tunewell.core.options import MODES, Options
from tunewell.core.records import STATUSES, Trial
from tunewell.runtime.inspection import Inspection
from tunewell.strategy.search import SearchResult

MODULES = ["tunewell", "tunewell.triton", "tunewell.ops", "tunewell.ops.torch"]
COMMANDS = typer.main.get_command(_application(VERBS)).commands


def parameters(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = {each.KEYWORD_ONLY: "keyword", each.VAR_KEYWORD: "**", each.VAR_POSITIONAL: "*"}
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({each.name}{default}) {place.get(each.kind, position)}"


def members(name, kind):
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = [member for base in kind.__mro__ if base.__module__.startswith("tunewell") for member in vars(base)]
    for member in {*fields, *own}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(kind, member, None)):
                yield from parameters(f"{name}.{member}", value)


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
            # Users are given these, and never make one.
            if callable(value) and not name.endswith(("Error", "NotTuned", "Decision", "Selector")):
                yield from parameters(name, value)
    for name, kind in {"measurement": Trial, "inspection": Inspection, "search result": SearchResult}.items():
        yield from members(name, kind)
    for kind, names in {
        "option": Options._fields,
        "mode": MODES,
        "status": STATUSES,
        "counter": tw.stats(),
    }.items():
        yield from (f"{kind} {name}" for name in names)
    for verb, command in COMMANDS.items():
        yield f"command {verb}"
        yield from (
            f"command {verb} {flag}" for each in command.params for flag in each.opts if flag[0] == "-"
        )


def test_the_surface_is_as_promised():
    promised, found = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert not promised - found, "programs that use these would break"
    assert not found - promised, "add these to surface.txt if users need them, or else make them private"


def test_the_operators_are_reached_by_their_full_names():
    code = "import tunewell as tw; assert tw.ops.matmul and tw.ops.torch.Conv3d"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_declaring_any_source_loads_no_heavy_library():
    code = """
import sys, tunewell as tw, tunewell.ops
for kind in tw.OpenCL, tw.CUDA, tw.HIP:
    tw.Kernel("k", kind("k.cu", grid=1, block=1), space=tw.Space({"BLOCK": [1, 2]}))
print(*{name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names)
"""
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    heavy = {
        "torch",
        "triton",
        "cuda",
        "pyopencl",
        "dask",
        "distributed",
        "rich",
        "typer",
        "jinja2",
        "plotly",
    }
    assert "tunewell" in loaded and heavy.isdisjoint(loaded)


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
