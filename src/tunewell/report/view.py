"""What the page holds on one kernel and device, within a number of bytes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.core.records import Config, StoredDecision, describe
from tunewell.report.analysis import analyse, best_so_far
from tunewell.report.brevity import brief, label, ratio, within
from tunewell.report.results import MOST_PARAMETERS, NO_WINNER, Results, Search
from tunewell.tuning.limit import share_of_roofline

_MOST_ROWS = 2000
_FEWEST_ROWS = 12
_MOST_ANALYSED = 200
_MOST_FIELDS = 64
_MOST_POOLED_CONFIGS = 200
_FASTEST_KEPT = 50


def overview(results: Results) -> dict[str, Any]:
    """The winner is the config that wins most often, and the gain a geometric mean."""
    searches = results.searches
    winners = Counter(each.winner for each in searches[: results.counted] if each.winner != NO_WINNER)
    winner, wins = winners.most_common(1)[0] if winners else (NO_WINNER, 0)
    gains = [math.log(gain) for each in searches if (gain := each.gain)]
    return {
        "kernel": label(results.kernel),
        "device": label(results.device),
        "problems": len(searches),
        "uncounted": len(searches) - results.counted,
        "tried": results.tried,
        "failed": sum([trial.status != "ok" for each in searches for trial in each.trials]),
        "winner": label(describe(_varying_part(results, winner))) if wins else None,
        "wins": wins,
        "winners": len(winners),
        "ms": brief(searches[0].time_ms) if len(searches) == 1 else None,
        "gain": ratio(sum(gains) / len(gains)) if gains else None,
        "gains": len(gains),
    }


def _varying_part(results: Results, number: int) -> Config:
    """Of this config; or all of it, where no other is known."""
    numbers = {each for search in results.searches for each in (search.winner, *search.configs)}
    config, others = results.config(number), list(map(results.config, numbers - {NO_WINNER}))
    return {
        name: value for name, value in config.items() if any(each.get(name, ...) != value for each in others)
    } or config


def view(results: Results, order: Sequence[int], room: int, home: Path | None) -> dict[str, Any]:
    """`order` ranks the searches by their claim to a place. A config or a problem is a list of texts."""
    names, chosen = results.names[:MOST_PARAMETERS], order[:_MOST_ROWS]
    every_field = dict.fromkeys(name for at in chosen for name in results.problem(results.searches[at]))
    fields = list(every_field)[:_MOST_FIELDS]
    rows = (_problem(results, results.searches[at], fields, names, home) for at in chosen)
    problems = within(room // 3, rows, _FEWEST_ROWS)
    analysed = chosen[: min(len(problems), _MOST_ANALYSED)]
    alone = (_alone(results, at, names, room // (2 * len(analysed))) for at in analysed)
    pooled = None
    if len(results.searches) > 1:
        pooled = analyse(results, None) | _pooled_configs(results, names, room // 12)
    return {
        "parameters": list(map(label, names)),
        "fields": list(map(label, fields)),
        "unnamed": len(results.names) - len(names) + len(every_field) - len(fields),
        "problems": problems,
        "alone": within(2 * room // 3, alone, 1),
        "pooled": pooled,
    }


def _cells(values: Mapping[str, Any], names: Sequence[str]) -> list[str | None]:
    return [label(values[name]) if name in values else None for name in names]


def _problem(
    results: Results, search: Search, fields: Sequence[str], names: Sequence[str], home: Path | None
) -> dict[str, Any]:
    row = {
        "problem": _cells(results.problem(search), fields),
        "config": None if search.winner == NO_WINNER else _cells(results.config(search.winner), names),
        "ms": brief(search.time_ms),
        "gain": brief(search.gain),
        "tried": len(search.trials),
        **(_roofline(search.decision, home) if search.decision else {"unfinished": True}),
    }
    return {name: value for name, value in row.items() if value is not None}


def _roofline(decision: StoredDecision, home: Path | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    work, peaks = decision.note("work", dict), decision.note("peaks", list)
    for name, pair in ("work", [work.get("flops"), work.get("traffic")]), ("peaks", peaks):
        if len(pair) == 2 and all(isinstance(each, int | float) and 1e-100 < each < 1e100 for each in pair):
            found[name] = list(map(brief, pair))
    with contextlib.suppress(OverflowError):  # A file's notes may be anything.
        if share := share_of_roofline(decision, home):
            found |= {"share": brief(share[0]), "bound": label(share[1])}
    return found


def _alone(results: Results, at: int, names: Sequence[str], room: int) -> dict[str, Any]:
    search = results.searches[at]
    rows = (
        [
            place + 1,
            _cells(search.trials[place].config, names),
            brief(search.trials[place].time_ms) if search.trials[place].status == "ok" else None,
            search.trials[place].status,
        ]
        for place in itertools.islice(_by_interest(results, at), _MOST_ROWS)
    )
    found = analyse(results, at) | {"trials": within(room, rows, _FEWEST_ROWS)}
    if decision := search.decision:
        found["default"] = _cells(decision.default[0], names) if decision.default else None
        about = (
            decision.note("about", dict).get("compiler"),
            decision.taken[:10],
            decision.note("stopped", str),
        )
        found["about"] = [label(each) for each in about if each]
    return found


def _by_interest(results: Results, at: int) -> Iterator[int]:
    """The places of a search's trials: the winner, the fastest, those that led, and the rest at random."""
    columns = results.columns.rows(slice(results.starts[at], results.starts[at + 1]))
    winner = np.flatnonzero(columns.config == results.searches[at].winner)
    fastest = np.argsort(columns.loss, kind="stable")[:_FASTEST_KEPT]
    leaders = np.unique(best_so_far(columns), return_index=True)[1][:_FASTEST_KEPT]
    others = np.random.default_rng(0).permutation(len(columns.loss))[:_MOST_ROWS]
    return iter(dict.fromkeys(np.concatenate([winner, fastest, leaders, others]).tolist()))


def _pooled_configs(results: Results, names: Sequence[str], room: int) -> dict[str, Any]:
    """Rows of a config, its wins, the problems that timed it, its mean loss on them, and its failures."""
    columns = results.columns.rows(slice(results.starts[results.counted]))
    winners = results.winners(results.counted)
    winners = winners[winners != NO_WINNER]
    numbers, places = np.unique(np.concatenate([winners, columns.config]), return_inverse=True)
    wins, places = np.bincount(places[: len(winners)], minlength=len(numbers)), places[len(winners) :]
    has_time = ~np.isnan(columns.loss)
    timed = np.bincount(places[has_time], minlength=len(numbers))
    failed = np.bincount(places[columns.failed], minlength=len(numbers))
    sums = np.bincount(places[has_time], columns.loss[has_time], len(numbers))
    means = np.where(timed, sums / np.maximum(timed, 1), math.inf)
    rows = (
        [
            _cells(results.config(numbers[at]), names),
            int(wins[at]),
            int(timed[at]),
            ratio(means[at]),
            int(failed[at]),
        ]
        for at in np.lexsort((means, -timed, -wins))[:_MOST_POOLED_CONFIGS]
    )
    return {"distinct": len(numbers), "configs": within(room, rows, _FEWEST_ROWS)}
