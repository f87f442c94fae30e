"""A user's project in a folder, and small kernels whose speed the test decides."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from typing import NamedTuple

import numpy as np
from fake_clock import TAKES, spend

import tunewell as tw

SAXPY = """
void saxpy(long n, float a, const float *x, float *y) {
    for (long start = 0; start < n; start += BLOCK) {
        long end = start + BLOCK < n ? start + BLOCK : n;
        for (long i = start; i < end; i++) y[i] += a * x[i];
    }
}
"""
# It returns its answer from a header, and DELAY=0 is by far the fastest.
ANSWER = f"""{TAKES.strip()}
#include "outer.h"
int answer(long n) {{
    takes(0.01 + DELAY * 0.1);
    return VALUE;
}}
"""
KERNELS = """
import tunewell as tw
answer = tw.Kernel(
    "answer", tw.C("answer.c"{keywords}), space=tw.Space({{"DELAY": [2, 0, 1]}}), key=["n"],
    inputs=lambda problem: (problem["n"],),
)
"""
PRELUDE = """
import json, os, sys, time
import numpy as np
import tunewell as tw
def say(value=None):
    print(json.dumps({"value": value, **tw.stats()}), flush=True)
"""
CALL_ANSWER = "from kernels import answer; say(answer(1))"


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def __getitem__(self, name):
        """From the last thing that the script said."""
        if not isinstance(name, str):
            return tuple.__getitem__(self, name)
        assert self.status == 0, self.err
        return json.loads(self.out.splitlines()[-1])[name]

    @property
    def warnings(self):
        return self.err.count("TunewellWarning")


class Project(contextlib.ExitStack):
    def __init__(self, folder, home):
        super().__init__()
        self.folder, self.home = folder, home
        folder.mkdir()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def with_answer(self, value=42, keywords=""):
        self.write("answer.c", ANSWER)
        self.write("outer.h", '#include "inner.h"\n')
        self.write("inner.h", f"#define VALUE {value}\n")
        self.write("kernels.py", KERNELS.format(keywords=keywords))
        return self

    def compiler(self, before="", flags="", name="stubcc"):
        """A script that logs its calls, runs `before`, and then the real compiler."""
        log = f'echo "$@" >> "{self.folder}/cc.log"'
        script = f'#!/bin/sh\n{log}\n{before}\nexec {shutil.which("cc")} "$@" {flags}\n'
        path = self.write(f"bin/{name}", script)
        path.chmod(0o755)
        return str(path)

    def compiled(self):
        """The stub compiler's calls that built a candidate."""
        return [
            line
            for line in (self.folder / "cc.log").read_text().splitlines()
            if "-shared" in line and "-iquote" in line
        ]

    def start(self, code, *words, **environment):
        return self._start(["-c", PRELUDE + textwrap.dedent(code), *words], environment)

    def python(self, code, *words, **environment):
        return finish(self.start(code, *words, **environment))

    def tunewell(self, *words, **environment):
        return finish(self._start(["-m", "tunewell", *words], environment))

    def _start(self, words, environment):
        settings = (
            os.environ
            | {"PYTHONDONTWRITEBYTECODE": "1"}
            | {name: str(each) for name, each in environment.items()}
        )
        if "PYTHONPATH" in environment:  # It adds to the tests' own, which brings the fake clock.
            settings["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        process = subprocess.Popen(
            [sys.executable, *map(str, words)],
            cwd=self.folder,
            env=settings,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process


def finish(process, seconds=200):
    out, err = process.communicate(timeout=seconds)
    return Ran(process.returncode, out, err)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def ones(n=64, dtype=np.float32):
    return np.ones(n, dtype)


def saxpy(source=SAXPY, blocks=(16, 64), **keywords):
    keywords = {"key": ["n"], "reference": lambda n, a, x, y: {"y": a * x + y}, **keywords}
    source = tw.C(source) if isinstance(source, str) else source
    return tw.Kernel(
        "saxpy", source, space=keywords.pop("space", None) or tw.Space({"BLOCK": blocks}), **keywords
    )


def paced(n, *, COST):
    spend(COST / 10 or 0.001)
    return n


def pacer(costs=(9, 1, 4), name="paced", where=(), default=None, **keywords):
    """A Python kernel that takes COST tenths of a millisecond."""
    space = tw.Space({"COST": costs}, where=where, default=default)
    return tw.Kernel(name, tw.Python(paced), space=space, **{"key": ["n"], **keywords})


def statuses(decision, parameter):
    return {each.config[parameter]: each.status for each in decision.measurements}


def call_until(is_done, call, seconds=60):
    """Plays a program that keeps calling. Returns how many calls it made."""
    deadline, calls = time.monotonic() + seconds, 0
    while not is_done():
        assert time.monotonic() < deadline, "it never happened"
        call()
        calls += 1
        time.sleep(0.002)
    return calls


def call_until_tuned(call):
    """In mode `background`, until the search has ended and a call has taken up its winner."""
    call()
    call_until(lambda: not any(each.name == "tunewell-background" for each in threading.enumerate()), call)
    call()
