"""The `predicted` rung: finds the selectors that apply to a call, and asks them."""

from __future__ import annotations

import functools
import os
import random
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunewell.core.domain import Rivals, domain_of
from tunewell.core.errors import Error, warn_once
from tunewell.core.records import Config, plain
from tunewell.lookup.history import History
from tunewell.solvers.configs import Configs
from tunewell.solvers.declaration import Declaration

if TYPE_CHECKING:
    from tunewell.selector.model import Candidates, Model

_MOST_CANDIDATES = 20_000
_MOST_MODELS = 64

_models: dict[str, tuple[object, Model | None]] = {}
_prepared: weakref.WeakKeyDictionary[Declaration, dict[Any, tuple[list[Config], Candidates]]] = (
    weakref.WeakKeyDictionary()
)


def models_for(history: History) -> Iterator[tuple[Path, Model]]:
    """From `selectors`, then bundles, then home, then the kernel's own."""
    catalog, declaration = history.catalog, history.declaration
    sources: list[tuple[Path, str, Callable[[], bytes] | None]] = [
        (path, str(path), None) for path in catalog.options.selectors
    ]
    for bundle in catalog.bundles:
        sources += [
            (bundle.path, f"{bundle.path}: {name}", functools.partial(bundle.member, name))
            for name in bundle.selectors
        ]
    in_home = [catalog.home.selector_path(name) for name in (declaration.name, "")]
    sources += [
        (path, str(path), None)
        for path in (*filter(os.path.exists, in_home), *declaration.shipped["selectors"])
    ]
    for path, place, read in sources:
        if (model := _model(path, place, read)) and model.kernel in (declaration.name, ""):
            yield path, model


def abstention(configs: Configs, history: History, model: Model) -> str | None:
    """Why `model` does not answer this call, or None."""
    try:
        if (reason := model.abstains(configs.call.problem, configs.device)) is None:
            _candidates(configs, model)
    except Error as error:
        # A model that names no kernel is offered to all of them, and may well be another's.
        if model.kernel or Path(model.place) in (
            *history.catalog.options.selectors,
            *configs.declaration.shipped["selectors"],
        ):
            warn_once(("selector", model.place), f"{error} The next rung answers.")
        return str(error)
    return reason


def knows_only_other_devices(configs: Configs, model: Model) -> bool:
    """Whether `model` can rank this call's configs, though it was trained on no such device."""
    try:
        model.problem_fields(configs.call.problem)
        return not model.knows(configs.device) and bool(_candidates(configs, model))
    except Error:
        return False


def ranking(configs: Configs, model: Model) -> Iterator[Config]:
    """Best first. The constraints that read arguments are left for the caller to test."""
    listed, candidates = _candidates(configs, model)
    return (listed[place] for place in candidates.best_first(configs.call.problem, configs.device))


def _model(path: Path, place: str, read: Callable[[], bytes] | None) -> Model | None:
    try:
        status = os.stat(path)
        signature: object = status.st_ino, status.st_size, status.st_mtime_ns
    except OSError:
        signature = None
    if (known := _models.get(place)) is None or known[0] != signature:
        from tunewell.selector.model import Model

        try:
            known = signature, Model.from_bytes(read(), place) if read else Model.load(path)
        except Error as error:
            warn_once(("selector", place), f"{error} The next rung answers.")
            known = signature, None
        if len(_models) >= _MOST_MODELS:
            _models.clear()
        _models[place] = known
    return known[1]


def _candidates(configs: Configs, model: Model) -> tuple[list[Config], Candidates]:
    """The configs to rank are the same for every problem, so they are encoded once."""
    prepared = _prepared.setdefault(configs.declaration, {})
    if (name := (model, configs.device)) not in prepared:
        declaration, context = configs.declaration, {"device": configs.call.place.device}
        domains = {
            each.name: domain_of(each.outline.reading_only(()), context) for each in declaration.solvers
        }
        domain = Rivals(domains) if declaration.has_rivals else domains[declaration.name]
        points = domain.listing(_MOST_CANDIDATES) or domain.sample(_MOST_CANDIDATES, random.Random(0))
        listed = [plain(domain.config(point)) for point in points]
        if len(prepared) >= _MOST_MODELS:
            prepared.clear()
        prepared[name] = listed, model.prepare(listed)
    return prepared[name]
