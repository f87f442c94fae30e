"""Puts the page together: the data that fits, the scripts, and Plotly from its own package."""

from __future__ import annotations

import importlib.util
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from tunewell.core.errors import Error
from tunewell.core.records import duration
from tunewell.core.version import __version__
from tunewell.report.brevity import embedded, label, within
from tunewell.report.portability import Devices
from tunewell.report.results import Results, Survey
from tunewell.report.view import overview, view

LARGEST_PAGE = 9_500_000
_ROOM_FOR_THE_REST = 400_000  # The scripts and styles, and the table for readers without scripts.
_LARGEST_VIEW = 1_500_000
_MOST_LISTED = 5000
_ROOM_FOR_PLAIN_ROWS = 40_000
_ASSETS = Path(__file__).with_name("assets")


def page(survey: Survey, source: str, *, home: Path | None = None, remarks: Sequence[str] = ()) -> bytes:
    """`source` names the database. `home` may know peaks that were measured after a search."""
    library = _plotly() if survey.results else ""
    room = LARGEST_PAGE - _ROOM_FOR_THE_REST - len(library.encode())
    by_size = sorted(survey.results, key=lambda each: -each.tried - len(each.searches))
    listed = within(room // 3, map(overview, by_size[:_MOST_LISTED]))
    views, matrices = _views(survey, by_size[: len(listed)], room - len(embedded(listed)), home)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    text = environment.get_template("page.html").render(
        source=label(source),
        version=__version__,
        totals=_totals(survey),
        remarks=[*remarks, *_left_out(len(by_size), len(listed), len(views))],
        superseded=_superseded(survey),
        plain_rows=within(_ROOM_FOR_PLAIN_ROWS, listed),
        duration=duration,
        data=embedded({"overview": listed, "views": views, "matrices": matrices, "pairCount": len(by_size)}),
        library=library,
        asset=lambda name: (_ASSETS / name).read_text("utf-8"),
    )
    return text.encode()


def _views(
    survey: Survey, listed: Sequence[Results], room: int, home: Path | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Of as many as fit, each with an equal share of the room that is left, and their kernels' matrices."""
    devices = defaultdict(list)
    for each in survey.results:
        devices[each.kernel].append(each)
    # By a hash, a sample has no pattern, and holds the same problems for each device.
    rank = [zlib.crc32(text.encode()) for text in survey.problems.texts]
    views: list[dict[str, Any]] = []
    matrices: list[dict[str, Any]] = []
    matrix_of: dict[str, int] = {}
    kernels: dict[str, Devices] = {}
    for each in listed:
        ranks = [(-min(len(search.trials), 1), rank[search.problem]) for search in each.searches]
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        new = []
        if each.kernel not in kernels:
            kernels[each.kernel] = Devices(devices[each.kernel])
            new.append(kernels[each.kernel].matrix())
        share = min(_LARGEST_VIEW, room // (1 + len(listed) - len(views)))
        made = view(each, kernels[each.kernel], order, share, home)
        made["matrix"] = matrix_of.setdefault(each.kernel, len(matrices))
        if (room := room - len(embedded([made, new]))) < 0:
            break
        views.append(made)
        matrices += new
    return views, matrices


def _totals(survey: Survey) -> dict[str, int]:
    return {
        "kernel": len({each.kernel for each in survey.results}),
        "device": len({each.device for each in survey.results}),
        "decision": survey.decisions,
        "measurement": survey.measurements,
    }


def _left_out(pairs: int, listed: int, viewed: int) -> Iterator[str]:
    if viewed < pairs:
        rows = f" and the largest {listed:,} are listed" if listed < pairs else ""
        yield (
            f"Of {pairs:,} pairs of kernel and device, the largest {viewed:,} have plots{rows}. "
            "Choose others with --kernel and --device."
        )


def _superseded(survey: Survey) -> str:
    decided = sum(each.finished for each in survey.results)
    older = {
        "measurements": survey.measurements - sum(each.tried for each in survey.results),
        "decisions": survey.decisions - decided,
    }
    amounts = " and ".join(f"{count:,} of the {noun}" for noun, count in older.items() if count)
    return amounts and (
        "Each problem shows its newest decision, and the last result of each config for that build, "
        f"which leaves out {amounts}."
    )


def _plotly() -> str:
    """Read, not imported: importing it takes longer than most reports do."""
    found = importlib.util.find_spec("plotly")
    script = Path(found.origin).parent / "package_data" / "plotly.min.js" if found and found.origin else None
    if script is None or not script.is_file():
        raise Error("A report draws with Plotly, which is not installed. Run `pip install plotly`.")
    return script.read_text("utf-8").replace("</script", "<\\/script")
