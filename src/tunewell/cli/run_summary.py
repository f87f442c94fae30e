"""What `tunewell run` says at its end, from the events of all its processes."""

from __future__ import annotations

import contextlib
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

_MOST_NAMED = 3
_MOST_LINES = 10  # of one kind

_Events = list[dict[str, Any]]


def events_in(path: Path) -> Iterator[dict[str, Any]]:
    """What `tally` wrote. A full disk may have cut a line short."""
    with open(path, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


class Summary:
    """`patterns` are those of the rules file. Each method gives the lines on one topic, if there are any."""

    def __init__(self, patterns: Collection[str]) -> None:
        self._patterns = patterns
        self._events: dict[str, _Events] = defaultdict(list)
        self._counts: Counter[str] = Counter()  # `tw.stats()`, over all the processes

    def lines(self, events: Iterable[dict[str, Any]]) -> Iterator[str]:
        for each in events:
            if each["event"] == "counted":
                self._counts[each["name"]] += 1
            else:
                self._events[each["event"]].append(each)
        yield f"tunewell: {self._adopted()}"
        speed = self._work, self._gain, self._cost_of_same_bits
        for topic in *speed, self._rejected, self._missed, self._left, self._rules:
            lines = list(topic())
            yield from (f"  {line}" for line in lines[:_MOST_LINES])
            if len(lines) > _MOST_LINES:
                yield f"  and {len(lines) - _MOST_LINES:,} more like these"

    def _adopted(self) -> str:
        if adopted := self._events["adopted"]:
            kernels, processes = (len({each[fact] for each in adopted}) for fact in ("name", "process"))
            return f"{_counted(kernels, 'kernel')} adopted, in {_counted(processes, 'process', 'es')}"
        if self._events["left"] or self._events["misruled"] or self._counts:
            return "0 kernels adopted"
        return (
            "0 kernels adopted. The program must launch one that has triton.autotune or a `space` in the "
            "rules, in a Python that has tunewell and inherits the command's environment variables."
        )

    def _work(self) -> Iterator[str]:
        counts = self._counts
        if counts or self._events["adopted"]:
            searches = _counted(counts["searches"], "search", "es")
            parts = [searches, _counted(counts["trials"], "trial"), _counted(counts["checks"], "check")]
            parts.append(_counted(counts["compiles"], "compile"))
            seconds = sum(each["seconds"] for each in self._events["searched"])
            yield ", ".join(parts) + (f"; {seconds:.1f} s spent searching" if seconds else "")

    def _gain(self) -> Iterator[str]:
        if ratios := _ratios(self._events["searched"], "default_ms", "time_ms"):
            yield f"gain over the first config: {ratios}"

    def _cost_of_same_bits(self) -> Iterator[str]:
        problems = {each["problem"]: each for each in self._events["reproduced"]}.values()
        if ratios := _ratios(problems, "time_ms", "fastest_ms"):
            yield f"cost of `reproducible`, as time over the fastest config's: {ratios}"
        if names := {each["name"] for each in problems if not each["repeats"]}:
            yield f"not reproducible, since the first config does not repeat itself: {_some(names)}"

    def _rejected(self) -> Iterator[str]:
        statuses: dict[str, Counter[str]] = defaultdict(Counter)
        for each in self._events["searched"]:
            statuses[each["name"]].update(each["rejected"])
        for name, counts in sorted(statuses.items()):
            if counts:
                causes = ", ".join(f"{count} {status}" for status, count in counts.most_common())
                yield f"rejected: {_counted(counts.total(), 'config')} of {name} ({causes})"

    def _missed(self) -> Iterator[str]:
        """Mode `background` serves a problem as a miss, and then tunes it."""
        tuned = {each["problem"] for each in self._events["searched"]}
        missed = (each for each in self._events["missed"] if each["problem"] not in tuned)
        if kernels := {each["problem"]: each["name"] for each in missed}:
            count, names = _counted(len(kernels), "problem"), _some(set(kernels.values()))
            yield f"missed: {count} of {names}. `tunewell show --misses` lists them."

    def _left(self) -> Iterator[str]:
        reasons = {each["name"]: each["reason"] for each in self._events["left"]}
        return (f"not adopted: {name}: {reason}" for name, reason in sorted(reasons.items()))

    def _rules(self) -> Iterator[str]:
        """After an error, the program may never have reached the kernels of the other patterns."""
        if reasons := {each["reason"] for each in self._events["misruled"]}:
            return (f"rules: {each}" for each in sorted(reasons))
        matched = {each["name"] for each in self._events["matched"]}
        unmatched = (each for each in self._patterns if each not in matched)
        return (f'rules: "{each}" matched no kernel that was tuned or served' for each in unmatched)


def _ratios(events: Iterable[dict[str, Any]], above: str, below: str) -> str:
    """Of two times, over the events that have both."""
    ratios = [(each[above] / each[below], each["name"]) for each in events if each[above] and each[below]]
    if not ratios:
        return ""
    mean, (most, name) = statistics.geometric_mean(ratio for ratio, _ in ratios), max(ratios)
    is_one_figure = f"{mean:.2f}" == f"{most:.2f}"
    return f"{mean:.2f}x" + ("" if is_one_figure else f" on average, and {most:.2f}x at most, for {name}")


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more


def _counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else ending}"
