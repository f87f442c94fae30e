"""Runs the parts of `make gpu-check` apart from each other, and tells how each went. It needs no package."""

import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from typing import NamedTuple

MOST_LINES, WIDTH = 95, 120
GRACE = 5  # Seconds for a part that has been interrupted to say what it has.
_OUTCOMES = "PASSED|FAILED|ERROR|SKIPPED"


class Part(NamedTuple):
    """`words` follow `python`. Unless it is pytest, it prints its figures, and all else to stderr."""

    name: str
    words: list[str]
    settings: dict[str, str] = {}  # noqa: RUF012
    may_skip: bool = False  # Whether it passes although all its tests were skipped.
    has_real_times: bool = True  # False where tests decide what the clock says.


class Result(NamedTuple):
    name: str
    status: str  # ok, skipped, MISSED, FAILED or TIMEOUT
    seconds: float
    summary: str
    details: list[str]  # Its figures, or the tests that failed.
    log: str

    @property
    def is_good(self):
        return self.status in ("ok", "skipped")


def run_side_by_side(parts, seconds, scratch, settings):
    """Each has a folder of `scratch` for its homes. None outlives this call."""
    started, running, ended = time.monotonic(), {}, {}
    try:
        for part in parts:
            running[part.name] = _start(part, scratch / part.name, settings)
        for limit, is_in_time in (seconds, True), (seconds + GRACE, False):
            while len(ended) < len(running) and (now := time.monotonic() - started) < limit:
                time.sleep(0.05)
                done = (
                    name for name, each in running.items() if name not in ended and each.poll() is not None
                )
                ended |= dict.fromkeys(done, (now, is_in_time))
            _signal([each for name, each in running.items() if name not in ended], signal.SIGINT)
    finally:
        _signal(running.values(), signal.SIGKILL)
    return [
        _judged(part, scratch / part.name, running[part.name].poll(), *ended.get(part.name, (seconds, False)))
        for part in parts
    ]


def _start(part, folder, settings):
    (folder / "homes").mkdir(parents=True)
    words = [*part.words, f"--basetemp={folder / 'homes'}"] if "pytest" in part.words else part.words
    own = {"GPU_CHECK_HOMES": str(folder / "homes"), "TUNEWELL_HOME": str(folder / "homes" / "home")}
    with open(folder / "out", "wb") as out, open(folder / "err", "wb") as err:
        return subprocess.Popen(
            [sys.executable, *words],
            env=settings | own | part.settings,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
            # A shell makes a job in the background ignore it, and Python would then not be interrupted.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )


def _signal(processes, number):
    for each in processes:
        with contextlib.suppress(OSError):
            os.killpg(each.pid, number)


def _judged(part, folder, code, seconds, is_in_time):
    out, err = ((folder / name).read_text(errors="replace") for name in ("out", "err"))
    status, summary, details = (_of_tests if "pytest" in part.words else _of_figures)(part, out, code)
    if not is_in_time:
        status = "TIMEOUT"
    elif status == "FAILED":
        details = [*details, *err.strip().splitlines()[-1:]] or [f"Its exit status was {code}."]
    log = f"==== {part.name}: {status}\n$ python {' '.join(part.words)}\n{out}{err}\n"
    return Result(part.name, status, seconds, summary, details, log)


def _of_tests(part, out, code):
    """From the line that pytest prints as each test ends, so that a run which is cut short still counts."""
    alone = re.findall(rf"(?m)^\S+\.py::(.+?) ({_OUTCOMES})\b", out)
    shared = re.findall(rf"(?m)^\[gw\d+\] (?:\[ *\d+%\] )?({_OUTCOMES}) \S+\.py::(.+?) *$", out)
    outcomes = dict(alone) | {name: outcome for outcome, name in shared}
    counts = collections.Counter(each.lower() for each in outcomes.values())
    summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    explained = re.findall(r"(?m)^(?:FAILED|ERROR) (?:\S+\.py::(?:\w+::)?)?(.+)", out)
    failed = explained or [name for name, outcome in outcomes.items() if outcome in ("FAILED", "ERROR")]
    begun = re.findall(r"(?m)^\S+\.py::(.+?) *$", out)
    failed += [f"{name} did not finish" for name in begun if not any(map(name.startswith, outcomes))]
    if code not in (0, 5):  # pytest gives 5 where whole files were skipped.
        return "FAILED", summary, failed
    skipped = [
        f"skipped: {each}" for each in dict.fromkeys(re.findall(r"(?m)^SKIPPED \[\d+\] \S+ (.+)", out))
    ]
    return "ok" if counts["passed"] else "skipped" if part.may_skip else "FAILED", summary, skipped


def _of_figures(part, out, code):
    figures = [re.sub(r" {3,}", "  ", line.strip()) for line in out.splitlines() if line.strip()]
    return "FAILED" if code else "MISSED" if any(map(_is_miss, figures)) else "ok", "", figures


def _is_miss(line):
    return "MISSED" in line.split()


def table(results, last_lines):
    """Where there is too much to show, the longest lists are cut, and missed targets are the last to go."""
    room = MOST_LINES - len(results) - len(last_lines)
    most = max(n for n in range(1, room + 1) if sum(min(len(each.details), n) for each in results) <= room)
    lines = []
    for each in results:
        lines.append(f"{each.name:<14} {each.status:<8} {each.seconds:4.0f} s  {each.summary}")
        details = each.details
        if len(details) > most:
            shown = sorted(details, key=_is_miss, reverse=True)[: most - 1]
            details = [*shown, f"and {len(details) - len(shown)} more in the log"]
        lines += [f"    {line}" for line in details]
    return "\n".join(line[:WIDTH].rstrip() for line in [*lines, *last_lines])
