"""Has a process's children adopt their kernels too, under the same options."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tunewell.core.options import ADOPTING, configure, export_options, options_from_code
from tunewell.startup.hook import install

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")


def adopting_variables() -> dict[str, str]:
    """What the environment needs, for every Python that starts in it to install the hook."""
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return {ADOPTING: "1", "PYTHONPATH": os.pathsep.join([_SITE, *(each for each in paths if each != _SITE)])}


def pass_on() -> None:
    import multiprocessing

    os.environ.update(adopting_variables())
    export_options()
    # A fork server keeps the environment that it started with. This dict is pickled for each new process.
    multiprocessing.current_process()._config["tunewell"] = _Inheritance()  # type: ignore[attr-defined]


class _Inheritance:
    """Pickled as a process is started, it holds the options of that moment."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (options_from_code(),)


def _inherit(settings: Mapping[str, Any]) -> _Inheritance:
    configure(**settings)
    install()
    pass_on()
    return _Inheritance()
