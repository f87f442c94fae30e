"""What users see of an answer."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewell.core.errors import printable
from tunewell.core.records import Config, Trial, describe, duration, latest

if TYPE_CHECKING:
    from tunewell.lookup.history import History
    from tunewell.solvers.checker import Answer
    from tunewell.solvers.configs import Configs

_FASTEST_SHOWN = 5
_ORIGINS = {
    "tuned": "found by a search just now",
    "stored": "found by an earlier search",
    "inherited": "found for another build or space",
    "predicted": "a selector's guess",
    "nearest": "the winner of the closest problem",
    "pinned": "set by the rules file",
    "default": "nothing better is known",
}


class Decision:
    """The config for one problem, and where it came from.

    `origin` is the rung that answered, and `path` its database. `time_ms` is None unless the config
    was measured for this device, build and problem. `measurements` has one entry for each config
    tried, and `stopped` says why that search ended. Print it, or show it in a notebook, for a summary.
    """

    __slots__ = ("_default_ms", "config", "measurements", "origin", "path", "stopped", "time_ms")

    def __init__(
        self,
        config: Config,
        origin: str,
        time_ms: float | None,
        path: Path | None,
        measurements: list[Trial],
        stopped: str | None,
        default_ms: float | None = None,
    ) -> None:
        self.config, self.origin, self.time_ms, self.path = config, origin, time_ms, path
        self.measurements, self.stopped, self._default_ms = measurements, stopped, default_ms

    def __repr__(self) -> str:
        time = "" if self.time_ms is None else f", {duration(self.time_ms)}"
        tried = f", best of {len(self.measurements)}" if self.measurements else ""
        return printable(f"<Decision {describe(self.config)}: {self.origin}{time}{tried}>")

    def __str__(self) -> str:
        lines = [f"Decision: {describe(self.config)}"]
        lines += [f"  {name:<8} {fact}" for name, fact in self._facts()]
        for place, (time, ratio, config) in enumerate(self._fastest()):
            lines.append(f"  {'' if place else 'fastest':<8} {time:<8} {ratio:>6}  {config}")
        return "\n".join(map(printable, lines))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        import html

        def row(name: str, *cells: str) -> str:
            # Notebooks align cells to the right, and typeset what stands between dollars outside <code>.
            style = f'style="text-align:left" colspan="{3 // len(cells)}"'
            spelt = "".join(f"<td {style}><code>{html.escape(printable(each))}</code></td>" for each in cells)
            return f'<tr><th style="text-align:left">{name}</th>{spelt}</tr>'

        rows = [row("Decision", describe(self.config)), *(row(*each) for each in self._facts())]
        rows += [row("" if place else "fastest", *each) for place, each in enumerate(self._fastest())]
        return f"<table>{''.join(rows)}</table>"

    def _facts(self) -> list[tuple[str, str]]:
        time = duration(self.time_ms) if self.time_ms else "not measured here"
        if self.time_ms and self._default_ms:
            time += f", {self._default_ms / self.time_ms:.2f}x the default's speed"
        failures = Counter(each.status for each in self.measurements if each.status != "ok")
        facts = {
            "time": time,
            "origin": f"{self.origin}: {_ORIGINS[self.origin]}",
            "database": str(self.path or ""),
            "search": self.stopped or "",
            "failed": ", ".join(f"{count} {status}" for status, count in failures.most_common()),
        }
        return [(name, fact) for name, fact in facts.items() if fact]

    def _fastest(self) -> list[tuple[str, str, str]]:
        timed = [(each.time_ms, each.config) for each in self.measurements if each.time_ms]
        timed.sort(key=lambda each: (each[0], each[1] != self.config))
        return [
            (duration(time_ms), f"{time_ms / (self.time_ms or timed[0][0]):.2f}x", describe(config))
            for time_ms, config in timed[: _FASTEST_SHOWN if len(timed) > 1 else 0]
        ]


def decision_of(answer: Answer, configs: Configs, history: History) -> Decision:
    offer, domain, measured = answer.offer, configs.domain, answer.measured
    record = None if offer.is_guess else offer.decision
    if measured is None:
        measured = latest(history.trials_of(record.build)) if record else []

    def live(config: Config) -> Config:
        return dict(config) if (point := domain.point(config)) is None else domain.config(point)

    trials = [
        Trial(live(each.config), each.status, each.time_ms, each.notes.get("reason")) for each in measured
    ]
    stopped = record.note("stopped", str) or None if record else None
    default_ms = record.default[1] if record and record.default else None
    return Decision(live(offer.config), offer.origin, offer.time_ms, offer.path, trials, stopped, default_ms)
