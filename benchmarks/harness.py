"""What every benchmark shares: interleaved timing, and one way to print a result."""

import statistics
import time
from pathlib import Path

SHARED = Path(__file__).resolve().parents[2] / "shared"


def interleaved(rounds, clock=time.perf_counter, warm_ups=0, **rivals):
    """Each rival's median seconds. They take turns, so that a slow spell hits all alike."""
    seconds = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, function in rivals.items():
            for _ in range(warm_ups):
                function()
            start = clock()
            function()
            seconds[name].append(clock() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def report(what, value, *, at_most=None, at_least=None, detail=""):
    """Print one figure beside its target."""
    if at_most is not None:
        target, verdict = f"<= {at_most:g}", "met" if value <= at_most else "MISSED"
    elif at_least is not None:
        target, verdict = f">= {at_least:g}", "met" if value >= at_least else "MISSED"
    else:
        target = verdict = ""
    print(f"{what:<62} {value:>9.4g} {target:>9} {verdict:<6} {detail}", flush=True)
