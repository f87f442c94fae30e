"""Every option, declared once, and the order in which settings override each other."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tunewell.core.errors import Error, did_you_mean, warn_once
from tunewell.core.files import default_home, named_homes
from tunewell.core.records import NOTHING

MODES = ("tune", "retune", "serve", "strict", "background")
_PREFIX = "TUNEWELL_"
ADOPTING = "_TUNEWELL_ADOPT"  # This variable is set where children adopt their Triton kernels.
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


class Options(NamedTuple):
    home: Path
    store: Path | None = None
    databases: tuple[Path, ...] = ()
    selectors: tuple[Path, ...] = ()
    mode: str = "tune"
    inherit: bool = False
    reproducible: bool = False
    budget: int | Literal["all"] | None = None
    seconds: float | None = None
    timeout: float | None = None
    seed: int = 0
    progress: bool | None = None
    cache_limit: int = 2 << 30
    rules: Path | None = None


def _path(value: Any) -> Path:
    if not os.fspath(value) or "\0" in os.fspath(value):
        raise ValueError
    return Path(os.path.abspath(os.path.expanduser(value)))


def path_list(value: Any) -> list[Any]:
    """One path, several in a list, or several in a string as in `PATH`."""
    if isinstance(value, str):
        return [part for part in value.split(os.pathsep) if part]
    return list(value) if isinstance(value, Iterable) else [value]


def _paths(value: Any) -> tuple[Path, ...]:
    return tuple(map(_path, path_list(value)))


def _mode(value: Any) -> str:
    return MODES[MODES.index(str(value).strip().lower())]


def _switch(value: Any) -> bool:
    spellings = ("0", "1", "false", "true", "no", "yes", "off", "on")
    return spellings.index(str(value).strip().lower()) % 2 == 1


def _whole(value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral) or int(value) < least:
        raise ValueError
    return int(value)


def _budget(value: Any) -> int | str:
    return "all" if str(value).strip().lower() == "all" else _whole(value, 1)


def _duration(value: Any) -> float:
    if isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ValueError
    return float(value)


def parse_size(value: Any) -> int:
    """Bytes, from a number or from text such as `500MB` or `2GiB`."""
    text = str(value).strip().lower().removesuffix("b")
    number = text.rstrip("kmgi")
    return _whole(int(float(number) * _SIZE_UNITS[text[len(number) :]]))


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "home": (_path, "a folder's path"),
    "store": (_path, "the path of a .json file, a .db file or a folder"),
    "databases": (_paths, "a list of paths"),
    "selectors": (_paths, "a list of paths"),
    "mode": (_mode, "one of " + ", ".join(MODES)),
    "inherit": (_switch, "true or false"),
    "reproducible": (_switch, "true or false"),
    "budget": (_budget, "a number of configs, at least 1, or 'all'"),
    "seconds": (_duration, "a number of seconds above 0"),
    "timeout": (_duration, "a number of seconds above 0"),
    "seed": (_whole, "a whole number, 0 or more"),
    "progress": (_switch, "true or false"),
    "cache_limit": (parse_size, "a number of bytes, or a size such as '500MB'"),
    "rules": (_path, "the path of a TOML file"),
}


def parsed(given: Mapping[str, Any], label: str = "The option {}") -> dict[str, Any]:
    """Checked values. None, which takes a setting away, stays None."""
    values = {}
    for name, value in given.items():
        if name not in _PARSERS:
            raise Error(f"There is no option {name!r}. {did_you_mean(name, _PARSERS)}")
        parser, expected = _PARSERS[name]
        try:
            values[name] = None if value is None else parser(value)
        except (ValueError, TypeError, KeyError, OverflowError):
            raise Error(f"{label.format(name)} must be {expected}, not {value!r}.") from None
    return values


def _updated(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in {**settings, **parsed(given)}.items() if value is not None}


# A scope is the number of one set of `with options` settings. Equal sets share their number, so a
# server that enters the same block for each request stays on the warm path.
SCOPE: contextvars.ContextVar[int] = contextvars.ContextVar("tunewell.scope", default=0)
_scope_numbers: dict[frozenset[tuple[str, Any]], int] = {frozenset(): 0}
_scopes: dict[int, Mapping[str, Any]] = {0: NOTHING}
_configured: Mapping[str, Any] = NOTHING
after_configure: list[Callable[[], None]] = []
after_rules: list[Callable[[], None]] = []  # These run whenever code names a rules file.
_overwritten: dict[str, str] = {}  # What the variables that `export_options` set held before.


def configure(**options: Any) -> None:
    """Set options for the whole process. None takes a setting away."""
    global _configured
    _configured = _updated(_configured, options)
    if ADOPTING in os.environ:
        export_options()
    for callback in (*after_configure, *(after_rules if "rules" in options else ())):
        callback()


def export_options() -> None:
    """Copy the configured options into the environment for children, and undo those that were taken away."""
    variables = as_variables(_configured)
    for name in variables:
        _overwritten.setdefault(name, os.environ.get(name, ""))
    os.environ.update(variables)
    for name in _overwritten.keys() - variables.keys():
        os.environ[name] = _overwritten.pop(name)
        if not os.environ[name]:
            del os.environ[name]


def as_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        _PREFIX + name.upper(): os.pathsep.join(map(str, value)) if isinstance(value, tuple) else str(value)
        for name, value in settings.items()
    }


@contextlib.contextmanager
def options(**options: Any) -> Iterator[None]:
    """Set options inside a `with` block, for this thread or task alone."""
    settings = _updated(_scopes[SCOPE.get()], options)
    number = _scope_numbers.setdefault(frozenset(settings.items()), id(settings))
    _scopes.setdefault(number, settings)
    token = SCOPE.set(number)
    try:
        for callback in after_rules if "rules" in options else ():
            callback()
        yield
    finally:
        SCOPE.reset(token)


def scoped_options(context: contextvars.Context | None = None) -> Mapping[str, Any]:
    """What `with options` blocks have set here, or in another thread's `context`."""
    return _scopes[SCOPE.get() if context is None else context.get(SCOPE, 0)]


def options_from_code() -> dict[str, Any]:
    """Those that `configure` and `with options` have set."""
    return {**_configured, **_scopes[SCOPE.get()]}


def options_from_anywhere() -> dict[str, Any]:
    """Those that the application has set, in code or in the environment."""
    return _from_environment() | options_from_code()


def current_options(own: Mapping[str, Any] = NOTHING) -> Options:
    """The options in force here. `own` are a kernel's parsed keywords, which give way to all else."""
    settings = {**own, **options_from_anywhere()}
    if "home" in settings:
        named_homes.add(settings["home"])
    else:
        settings["home"] = default_home()
    return Options(**settings)


@functools.lru_cache(maxsize=1)
def _ours_among(variables: tuple[bytes | str, ...]) -> list[str]:
    """Decoding every variable's name would take a quarter of a call that the warm path does not know."""
    return [name for name in map(os.fsdecode, variables) if name.startswith(_PREFIX)]


def _from_environment() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for variable in _ours_among(tuple(getattr(os.environ, "_data", os.environ))):
        name, text = variable.removeprefix(_PREFIX).lower(), os.environ.get(variable, "")
        if name not in _PARSERS:
            advice = did_you_mean(variable, [_PREFIX + known.upper() for known in _PARSERS])
            if advice.startswith("Did"):
                warn_once(variable, f"{variable} is not an option, so it has no effect. {advice}")
        elif text.strip():
            settings |= parsed({name: text}, variable)
    return settings
