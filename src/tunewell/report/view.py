"""What the page holds on one kernel and device, within a number of bytes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.core.records import Config, StoredDecision, describe
from tunewell.report.analysis import analyse, best_so_far
from tunewell.report.brevity import brief, label, ratio, within
from tunewell.report.cells import cells, config_cells
from tunewell.report.failures import failures
from tunewell.report.portability import Devices
from tunewell.report.results import MOST_PARAMETERS, NO_WINNER, Results, Search
from tunewell.tuning.limit import share_of_roofline

_MOST_ROWS = 2000
_FEWEST_ROWS = 12
_MOST_ANALYSED = 200
_MOST_FIELDS = 64
_MOST_POOLED_CONFIGS = 200
_FASTEST_KEPT = 50
_MOST_POINTED_TO = 100  # So many configs that the page names elsewhere are kept, whatever the room.
_MOST_DEVICES_NAMED = 3
_LONGEST_WINNER = 200


def overview(results: Results) -> dict[str, Any]:
    """The winner is the config that wins most often, and the gain a geometric mean."""
    searches, winner = results.searches, results.most_frequent_winner
    config = results.config(winner) if results.wins else {}
    shown = _in_one_cell(_varying_part(results, winner)) if results.wins else {}
    names = list(config)[:MOST_PARAMETERS]
    gains = [math.log(gain) for each in searches if (gain := each.gain)]
    return {
        "kernel": label(results.kernel),
        "device": label(results.device),
        "problems": len(searches),
        "uncounted": len(searches) - results.counted,
        "tried": results.tried,
        "failed": sum([trial.status != "ok" for each in searches for trial in each.trials]),
        "winner": label(describe(shown)) if results.wins else None,
        "omitted": len(config) - len(shown),
        "parameters": list(map(label, names)),
        "config": config_cells(config, names) if results.wins else None,
        "wins": results.wins[winner],
        "winners": len(results.wins),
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


def _in_one_cell(config: Config) -> Config:
    """As many whole parameters as fit."""
    return dict(within(_LONGEST_WINNER, config.items(), 1))


def view(
    results: Results, devices: Devices, order: Sequence[int], room: int, home: Path | None
) -> dict[str, Any]:
    """`order` ranks the searches by their claim to a place. A config or a problem is a list of texts."""
    names, chosen = results.names[:MOST_PARAMETERS], order[:_MOST_ROWS]
    every_field = dict.fromkeys(name for at in chosen for name in results.problem(results.searches[at]))
    fields = list(every_field)[:_MOST_FIELDS]
    rows = (_problem(results, results.searches[at], fields, names, home) for at in chosen)
    problems = within(room // 3, rows, _FEWEST_ROWS)
    analysed = chosen[: min(len(problems), _MOST_ANALYSED)]
    alone = (_alone(results, devices, at, names, room // (2 * len(analysed))) for at in analysed)
    pooled = None
    if len(results.searches) > 1:
        failed, examples = failures(results.searches, names)
        pooled = analyse(results, None) | _pooled_configs(results, devices, examples, names, room // 12)
        pooled["failures"] = failed
    return {
        "parameters": list(map(label, names)),
        "fields": list(map(label, fields)),
        "unnamed": len(results.names) - len(names) + len(every_field) - len(fields),
        "problems": problems,
        "alone": within(2 * room // 3, alone, 1),
        "pooled": pooled,
    }


def _problem(
    results: Results, search: Search, fields: Sequence[str], names: Sequence[str], home: Path | None
) -> dict[str, Any]:
    row = {
        "id": search.problem,  # It is the same on every device.
        "problem": cells(results.problem(search), fields),
        "config": None if search.winner == NO_WINNER else config_cells(results.config(search.winner), names),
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


def _alone(results: Results, devices: Devices, at: int, names: Sequence[str], room: int) -> dict[str, Any]:
    """A trial's row is its number, config, time and status, and then any other devices that it wins on."""
    search, (failed, examples) = results.searches[at], failures([results.searches[at]], names)
    decision, winners = search.decision, devices.winners.get(search.problem, {})
    default = [results.number_of(decision.default[0])] if decision and decision.default else []
    named = [search.winner, *default, *examples, *winners, results.most_frequent_winner]
    place_of = {number: place for place, number in enumerate(search.configs)}
    pointed_to = [
        place_of[each] for each in dict.fromkeys([*named, *devices.frequent_winners]) if each in place_of
    ]
    places = dict.fromkeys(itertools.chain(pointed_to, _by_interest(results, at)))
    rows = (
        [
            place + 1,
            config_cells(search.trials[place].config, names),
            brief(search.trials[place].time_ms) if search.trials[place].status == "ok" else None,
            search.trials[place].status,
            *_other_devices(winners.get(search.configs[place], ()), results),
        ]
        for place in itertools.islice(places, _MOST_ROWS)
    )
    trials = within(room, rows, _FEWEST_ROWS + min(len(pointed_to), _MOST_POINTED_TO))
    found = analyse(results, at) | {"trials": trials, "failures": failed}
    found["matrix"] = devices.matrix_of(search.problem)
    if decision:
        found["default"] = config_cells(results.config(default[0]), names) if default else None
        about = (
            decision.note("about", dict).get("compiler"),
            decision.taken[:10],
            decision.note("stopped", str),
        )
        found["about"] = [label(each) for each in about if each]
    return found


def _other_devices(devices: Sequence[str], results: Results) -> list[str]:
    """One text that names them, or none."""
    others = [each or "(unnamed)" for each in devices if each != results.device]
    more = f" and {len(others) - _MOST_DEVICES_NAMED} more" if len(others) > _MOST_DEVICES_NAMED else ""
    return [label(", ".join(others[:_MOST_DEVICES_NAMED]) + more)] if others else []


def _by_interest(results: Results, at: int) -> Iterator[int]:
    """The places of a search's trials: the fastest, those that led, and the rest at random."""
    columns = results.columns.rows(slice(results.starts[at], results.starts[at + 1]))
    fastest = np.argsort(columns.loss, kind="stable")[:_FASTEST_KEPT]
    leaders = np.unique(best_so_far(columns), return_index=True)[1][:_FASTEST_KEPT]
    others = np.random.default_rng(0).permutation(len(columns.loss))[:_MOST_ROWS]
    return iter(dict.fromkeys(np.concatenate([fastest, leaders, others]).tolist()))


def _pooled_configs(
    results: Results, devices: Devices, examples: Sequence[int], names: Sequence[str], room: int
) -> dict[str, Any]:
    """Rows of a config, its wins, the problems that timed it, its mean loss on them, and its failures.

    After those come any other devices whose most frequent winner it is.
    """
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
    ranked = np.lexsort((means, -timed, -wins))
    named = [results.most_frequent_winner, *examples, *devices.frequent_winners]
    pointed_to = ranked[np.isin(numbers[ranked], named)]
    winning = ranked[(wins[ranked] > 0) | np.isin(numbers[ranked], devices.ever_winning)]
    chosen = dict.fromkeys(np.concatenate([pointed_to, winning, ranked[:_MOST_POOLED_CONFIGS]]).tolist())
    rows: Iterator[list[Any]] = (
        [
            config_cells(results.config(numbers[at]), names),
            int(wins[at]),
            int(timed[at]),
            ratio(means[at]),
            int(failed[at]),
            *_other_devices(devices.frequent_winners.get(numbers[at], ()), results),
        ]
        for at in itertools.islice(chosen, _MOST_ROWS)
    )
    kept = within(room, rows, _FEWEST_ROWS + min(len(pointed_to), _MOST_POINTED_TO))
    kept.sort(key=lambda row: (-row[1], -row[2], row[3] or math.inf))
    return {"distinct": len(numbers), "configs": kept}
