"""Launches a kernel that was not written for tunewell. Whatever goes wrong, it runs as it did before."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from tunewell.backends.triton.program import jitted_in
from tunewell.core.errors import Error, NotTuned, RulesError, warn_once
from tunewell.core.pytorch import unobserved
from tunewell.core.state import lazy, tally
from tunewell.triton.hazards import Hazards
from tunewell.triton.launcher import Entry, Launcher
from tunewell.triton.warm_code import Fire

if TYPE_CHECKING:
    from tunewell.solvers.checker import Answer

_LONGEST_REASON = 300


class Unadoptable(Error):
    """Its message is a clause that says why."""


def say_left(name: str, cause: BaseException | str) -> None:
    reason = str(cause) if isinstance(cause, Error | str) else f"{type(cause).__name__}: {cause}"
    reason = " ".join(reason.split())[:_LONGEST_REASON].rstrip(".")
    tally("left", name, reason=reason)
    warn_once(
        ("not adopted", name),
        f"{name} is not adopted, and runs as it did: {reason}. To silence this, give it adopt = false in a "
        "rules file.",
    )


class Guest(Launcher):
    _is_tallied = False

    def _as_before(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Launches without tunewell."""
        raise NotImplementedError

    def _as_left(self) -> Fire:
        """How it is launched from now on, since it cannot be adopted."""
        return self._as_before

    @lazy
    def _hazards(self) -> Hazards:
        return Hazards(jitted_in(self._tuner.fn))

    def _cold(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        try:
            self.keep_up()
            if not self.view.rule.adopt:
                return self._leaving(None)
            with unobserved():
                entry = self._entry(grid, args, kwargs)
        except RulesError:
            raise
        except NotTuned:
            self._tally()
            raise
        except Exception as error:
            if _has_spoilt_the_gpu(error):
                raise
            return self._leaving(error)
        self._tally()
        return entry

    def _tally(self) -> None:
        if not self._is_tallied:
            self._is_tallied = True
            tally("adopted", self.name)

    def _leaving(self, cause: Exception | None) -> Entry:
        """A launch that fails without tunewell too is the caller's mistake, and no reason to leave."""
        launch = self._as_left() if cause else self._as_before

        def fire(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = launch(grid, args, kwargs)
            self._forget()
            self.enter = launch
            if cause:
                say_left(self.name, cause)
            return result

        return getattr(self._tuner, "best_config", self.view.listed[0]), fire

    def _chosen(
        self, name: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Answer | None]:
        if hazard := self._hazards.of_launch(self._named(args, kwargs), self.view.hooks()):
            raise Unadoptable(hazard)
        return super()._chosen(name, args, kwargs)

    def _explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The program may catch Triton's own error, so that is the one it gets."""


def _has_spoilt_the_gpu(error: Exception) -> bool:
    """Then nothing more can run in this process, and our error names the config."""
    from tunewell.measure.executors import FatalCrash

    return isinstance(error.__cause__, FatalCrash)
