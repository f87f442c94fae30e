"""One search in pieces, for processes that pass each other measurements.

`propose` and `try_configs` take turns until nothing is proposed. Then `settle` is followed by an ordinary
search, which resumes from all that was measured and so has only the finals left to run.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tunewell.check.cases import Untelling
from tunewell.core.domain import Point
from tunewell.core.records import Config, Measurement, plain
from tunewell.runtime import verdicts
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.progress import Progress
from tunewell.runtime.request import Request
from tunewell.runtime.resolving import Resolution
from tunewell.runtime.trials import Trials
from tunewell.runtime.tuning import _Search, _set_baseline
from tunewell.strategy.exhaustive import Exhaustive

_MOST_LISTED = 4096  # in one round


def propose(request: Request, count: int, asked: Sequence[Config]) -> tuple[list[Config], list[Measurement]]:
    """About `count` configs to try next, or more where no result steers the search; and any disagreements.

    Those that were `asked` for before are not proposed again, even if nothing could be recorded of them.
    """
    if not asked and Resolution(request).foresee():  # It is stored already.
        return [], []
    try:
        with _piece(request, afresh=False) as piece:
            points = piece.propose(count, _points(request, asked))
            return [plain(request.domain.config(point)) for point in points], piece.disagreements()
    except Untelling:
        return [], []  # The last search meets it again, and says so.


def try_configs(request: Request, configs: Sequence[Config]) -> list[Measurement]:
    """Records what it finds, but returns disagreements with the default, which only `settle` can judge."""
    with _piece(request, afresh=True, trying=_points(request, configs)) as piece:
        piece.explore()
        return piece.disagreements()


def settle(request: Request) -> None:
    """Raises unless, over all the pieces, most configs agree with the default."""
    with _piece(request, afresh=False) as piece:
        piece.require_agreement()


def _points(request: Request, configs: Sequence[Config]) -> list[Point]:
    return [point for config in configs if (point := request.domain.valid_point(config)) is not None]


@contextlib.contextmanager
def _piece(request: Request, afresh: bool, trying: Sequence[Point] | None = None) -> Iterator[_Piece]:
    request.default  # noqa: B018 - an empty space is reported before any work
    with Trials(request) as trials, Progress(request) as progress:
        piece = _Piece(request, Lookup(request), trials, progress, afresh)
        if trying is not None:
            piece._strategy = Exhaustive(trying)
        yield piece


class _Piece(_Search):
    def propose(self, count: int, asked: Sequence[Point]) -> list[Point]:
        request, trials, strategy = self._request, self._trials, self._strategy
        for point in set(asked) - trials.results.keys():
            strategy.tell(point, None)
        # All pieces must be compared with one baseline, and a search resumes only once something has worked.
        needs_default = request.declaration.standard.against == "default"
        if needs_default and request.default not in trials.results:
            self._try(request.default)
        while not trials.least_ms and (batch := strategy.ask(1)):
            self._try(batch[0])
        if not trials.least_ms:
            raise verdicts.nothing_worked(request, trials)
        default = trials.results.get(request.default)
        if (needs_default and not (default and default.time_ms)) or self._reason_to_stop():
            return []
        return strategy.ask(_MOST_LISTED if isinstance(strategy, Exhaustive) else count)

    def _try(self, point: Point) -> None:
        strategy, self._strategy = self._strategy, Exhaustive([point])
        self.explore()
        self._strategy, self._stopped = strategy, ""
        result = self._trials.results.get(point)
        strategy.tell(point, result.time_ms if result else None)

    def disagreements(self) -> list[Measurement]:
        trials = self._trials
        return [each for each in trials.results.values() if each.run == trials.run and trials.disagrees(each)]

    def require_agreement(self) -> None:
        _set_baseline(self._request, self._trials)
        verdicts.require_agreement(self._request, self._trials)
