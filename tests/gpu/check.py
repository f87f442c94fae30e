"""`make gpu-check`: the GPU tests and benchmarks, from the checkout, offline and within ten minutes."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from parts import GRACE, WIDTH, Part, run_side_by_side, table

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 560
SAVING_SECONDS = 20
# Other processes on the GPU would spoil what the first measure, and would suffer from the second.
TIMES, FAULTS = "test_times_are or test_the_peaks or are_timed_on_the_device", "ends_only_the_worker"
MACHINE = """
import importlib.metadata, os, platform, torch
wanted = ("torch", "triton", "cupy", "cuda-bindings", "nvidia-cuda-nvrtc", "numpy")
found = sorted({f"{each.name} {each.version}" for each in importlib.metadata.distributions()})
print(*[each for each in found if each.startswith(wanted)], sep=", ")
print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {torch.cuda.get_device_name()}")
import tunewell
print(tunewell.CUDA("")._describe().partition(". ")[0])
"""


class Stage(NamedTuple):
    """Its parts run side by side. It gets its `share` of the time, and what earlier stages left over."""

    share: int
    parts: list[Part]


def tests(name, paths, selected=f"not ({TIMES} or {FAULTS})", processes=1, **more):
    words = ["-m", "pytest", "-v", "-rfEs", "--durations=5", "-p", "no:cacheprovider", "-k", selected]
    if importlib.util.find_spec("pytest_timeout"):
        words += ["-p", "pytest_timeout", "--timeout=90"]
    if importlib.util.find_spec("xdist"):  # It also goes on after a test has ended its process.
        words += ["-p", "xdist.plugin", f"--numprocesses={min(processes, os.cpu_count())}"]
    return Part(name, [*words, *map(str, paths)], **more)


def stages():
    files = {each.stem.removeprefix("test_"): [each] for each in sorted(ROOT.glob("tests/gpu/test_*.py"))}
    every_file = [each for [each] in files.values()]
    launched = {"settings": {"AUTOTUNE_SUITE": "launched"}, "has_real_times": False}
    adoption = {"settings": {"ADOPTION_DEVICE": "cuda"}, "has_real_times": False}
    together = [
        tests("cuda", files.pop("cuda"), processes=4),
        tests("triton", files.pop("triton"), processes=2),
        tests("autotune", [ROOT / "tests/autotune/launched"], processes=3, **launched),
        tests("adoption", [ROOT / "tests/adoption/test_programs.py"], processes=2, **adoption),
        tests("ops", files.pop("ops"), processes=3),
        tests("opencl", files.pop("opencl"), may_skip=True),
        tests("others", [each for [each] in files.values()]),
    ]
    tuners = {"matmul": 80, "attention": 80, "layer_norm": 45, "softmax": 45}
    return [
        Stage(20, [Part("machine", ["-c", MACHINE])]),
        Stage(20, [Part("launch", ["benchmarks/gpu_cuda.py"])]),
        Stage(130, together),
        Stage(35, [tests("times", every_file, TIMES)]),
        *(Stage(share, [Part(name, ["benchmarks/gpu_triton.py", name])]) for name, share in tuners.items()),
        Stage(55, [Part("conv", ["benchmarks/gpu_conv.py"])]),
        # Last, in case the hang leaves the GPU unusable.
        Stage(50, [tests("faults", every_file, FAULTS)]),
    ]


def environment(scratch):
    """None of the user's settings and caches, and none of the plugins that pytest would find."""
    own = ("TUNEWELL_", "TRITON_INTERPRET", "PYTEST_")
    return {name: value for name, value in os.environ.items() if not name.startswith(own)} | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "REAL_CLOCK": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "COLUMNS": "300",
        "TRITON_CACHE_DIR": str(scratch / "triton-cache"),
    }


def save_timings(homes, database, settings):
    """How many the database now has, or else an error. It is a process too, so that it can end nothing."""
    command = [sys.executable, ROOT / "tests/gpu/save_timings.py", homes, database]
    try:
        ran = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=SAVING_SECONDS)
    except subprocess.TimeoutExpired as error:
        return "", f"{error}\n"
    return (
        ran.stdout.strip(),
        f"{ran.stderr}Its exit status was {ran.returncode}.\n" if ran.returncode else "",
    )


def check(chosen, folder, seconds):
    """Whether all went well. The folder is brought up to date after each stage, in case the run is ended."""
    deadline, results, saved, unsaved = time.monotonic() + seconds, [], "no measurements", []
    each_share = seconds / sum(stage.share for stage in chosen)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name, open(folder / "log.txt", "a", buffering=1) as log:
        settings = environment(scratch := Path(name))
        for at, stage in enumerate(chosen):
            reserved = each_share * sum(later.share for later in chosen[at + 1 :])
            allowed = max(deadline - time.monotonic() - reserved - GRACE, each_share * stage.share / 2)
            ran = run_side_by_side(stage.parts, allowed, scratch, settings)
            for part, result in zip(stage.parts, ran, strict=True):
                print(f"{result.name}: {result.status} after {result.seconds:.0f} s", flush=True)
                log.write(result.log)
                if part.has_real_times:
                    count, error = save_timings(scratch / part.name, folder / "timings.db", settings)
                    saved, unsaved = count or saved, unsaved + [part.name] * bool(error)
                    log.write(error)
            results += ran
            bad = [each.name for each in results if not each.is_good] + [f"saving {each}" for each in unsaved]
            files = ["log.txt", "table.txt", *(each.name for each in folder.glob("timings.db"))]
            last_lines = [
                f"{folder} has {', '.join(files)}, with {saved}.",
                *textwrap.wrap(f"Not passed: {', '.join(bad)}" if bad else "Every part passed.", WIDTH),
            ]
            (folder / "table.txt").write_text(shown := table(results, last_lines) + "\n")
    print(f"\n{shown}", end="")
    return not bad


def main():
    everything = stages()
    names = [part.name for stage in everything for part in stage.parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the log, the table and the database")
    parser.add_argument("parts", nargs="*", help=f"only these, of: {' '.join(names)}")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all of them together")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(names):
        parser.error(f"there is no part {', '.join(sorted(unknown))}. Choose from: {' '.join(names)}")
    chosen = [
        Stage(stage.share, parts)
        for stage in everything
        if (parts := [each for each in stage.parts if each.name in (given.parts or names)])
    ]
    folder = given.folder.resolve()
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the parts are ended too.
    return 0 if check(chosen, folder, given.seconds) else 1


if __name__ == "__main__":
    sys.exit(main())
