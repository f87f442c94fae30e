"""Converting, merging and reading databases. Arguments pick from convert, merge, lookup and read."""

import csv
import gzip
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from harness import SHARED, interleaved, report

from tunewell.catalog.open import open_database
from tunewell.catalog.output import OutputDatabase
from tunewell.cli.main import main
from tunewell.core.records import Build, Measurement, StoredDecision

MIOPEN = SHARED / "data" / "selection" / "miopen_conv2d.csv.gz"
BUILD = Build("1" * 32, "2" * 32, "3" * 32)


def records(problems, configs, seed=0):
    """Finished searches. Each seed times the same problems anew, so most winners conflict."""
    rng = random.Random(seed)
    choices = [{"BLOCK": 16 * (1 + number // 4), "UNROLL": number % 4} for number in range(configs)]
    for size in range(problems):
        problem, run, taken = (
            {"m": size % 1000, "n": size // 1000},
            f"run-{seed}-{size}",
            "2026-01-01T00:00:00.000Z",
        )
        times = [1 + rng.random() for _ in choices]
        for config, time_ms in zip(choices, times, strict=True):
            yield Measurement("k", "d", BUILD, problem, config, "ok", time_ms, 0.01, problem, run, taken)
        best = min(times)
        yield StoredDecision("k", "d", BUILD, "s", problem, choices[times.index(best)], best, run, taken)


def csv_pass():
    with gzip.open(MIOPEN, "rt", newline="") as file:
        for _ in csv.reader(file):
            pass


def convert(folder):
    if not MIOPEN.exists():
        print(f"convert: skipped, as {MIOPEN} is absent")
        return
    peaks = []

    def command():
        target = folder / f"miopen{len(peaks)}.db"
        child = subprocess.Popen(
            [sys.executable, "-m", "tunewell", "convert", MIOPEN, target], stdout=subprocess.DEVNULL
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
        assert child.returncode == 0
        peaks.append(usage.ru_maxrss * 1024 / 1e6)

    seconds = interleaved(2, ours=command, bare=csv_pass)
    detail = f"{seconds['ours']:.1f} s and {seconds['bare']:.1f} s"
    report(
        "convert 1.46M rows to SQLite / a csv.reader pass",
        seconds["ours"] / seconds["bare"],
        at_most=10,
        detail=detail,
    )
    report("  its peak memory, MB", max(peaks), at_most=500)


def merge(folder):
    def merging(problems, suffix):
        inputs = [folder / f"{problems}-{seed}{suffix}" for seed in range(2)]
        for seed, path in enumerate(inputs):
            OutputDatabase(path).write(records(problems, 10, seed))

        def run():
            target = folder / f"merged{suffix}"
            target.unlink(missing_ok=True)
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
                try:
                    main(["merge", *map(str, inputs), "-o", str(target)])
                except SystemExit as end:
                    assert not end.code

        return run

    for suffix in ".db", ".json":
        seconds = interleaved(3, small=merging(500, suffix), large=merging(5000, suffix))
        detail = f"{seconds['large']:.2f} s and {seconds['small']:.2f} s, without start-up"
        report(
            f"merge of 110,000 records / of 11,000 ({suffix})",
            seconds["large"] / seconds["small"],
            at_most=12,
            detail=detail,
        )


def lookup(folder):
    def looking(problems, suffix):
        OutputDatabase(path := folder / f"lookup{problems}{suffix}").write(records(problems, 100))

        def run():
            for size in range(0, problems, problems // 10):
                problem = {"m": size % 1000, "n": size // 1000}
                assert list(open_database(path).decisions("k", "d", problem))

        return run

    for suffix, name in (".db", "SQLite"), ("", "folder"):
        seconds = interleaved(50, small=looking(10, suffix), large=looking(10_000, suffix))
        detail = f"{seconds['large'] * 100:.2f} ms each, opening included"
        report(
            f"look-up among 1M measurements / among 1,000 ({name})",
            seconds["large"] / seconds["small"],
            at_most=2,
            detail=detail,
        )


def read(folder):
    def timed(what, function):
        start = time.perf_counter()
        count = sum(1 for _ in function())
        report(f"{what}, s", time.perf_counter() - start, detail=f"{count:,} records")

    decisions = [each for each in records(100_000, 1) if isinstance(each, StoredDecision)]
    for suffix in ".db", ".json", "":
        OutputDatabase(path := folder / f"decided{suffix}").write(decisions)
        timed(
            f"all decisions of a kernel ({suffix or 'folder'})",
            lambda path=path: open_database(path).decisions("k"),
        )
    if MIOPEN.exists():
        timed("all rows of miopen_conv2d.csv.gz", lambda: open_database(MIOPEN).measurements())


if __name__ == "__main__":
    for part in convert, merge, lookup, read:
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
