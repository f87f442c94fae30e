"""Chooses what goes in a bundle."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tunewell.catalog.bundle_triton import Wanted, is_tritons
from tunewell.core.domain import SOLVER
from tunewell.core.records import HARMFUL, Config, Measurement, StoredDecision, canonical
from tunewell.toolchain.binaries import Binary


class Contents(NamedTuple):
    measurements: list[Measurement]
    binaries: list[Binary]
    without_binary: list[StoredDecision]  # Compiled kernels' decisions whose winner was not at hand.


class _Name(NamedTuple):
    build: Any
    config: Config

    def text(self, ignored: Sequence[str] = ()) -> str:
        return canonical(
            [self.build, {name: each for name, each in self.config.items() if name not in ignored}]
        )


def choose(
    decisions: Sequence[StoredDecision], measurements: Iterable[Measurement], at_hand: Sequence[Binary]
) -> Contents:
    """The binaries of the winners and their alternatives, and the measurements that serving can use.

    Of several binaries for one variant and build, the last of `at_hand` is taken. Triton's have been chosen
    already, by `bundle_triton`.
    """
    tritons = list(filter(is_tritons, at_hand))
    wanted = [
        name
        for decision in decisions
        for config in _shipped(decision)
        for name in _binary_name(decision, config)
    ]
    # A binary serves all the configs that differ only in parameters which it ignores.
    served: dict[tuple[str, ...], dict[str, set[str]]] = {}
    found: dict[str, dict[str, Binary]] = {}
    sources = {name.build[0] for name in wanted}
    for binary in itertools.filterfalse(is_tritons, at_hand):
        if binary.about.get("source") in sources:  # A prototype that only a compiler could read.
            found[binary.about["variant"]] = {"": binary}
        about, ignored = binary.about, tuple(binary.about.get("ignores", ()))
        if ignored not in served:
            served[ignored] = {}
            for name in wanted:
                served[ignored].setdefault(name.text(ignored), set()).add(name.text())
        own = _Name(about.get("build"), about.get("config") or {})
        for text in served[ignored].get(own.text(ignored), ()):
            variants = found.setdefault(text, {})
            if text == own.text() or about["variant"] not in variants:
                variants[about["variant"]] = binary
    configs: dict[str, set[str]] = {}
    for decision in decisions:
        configs.setdefault(_case(decision), set()).update(map(canonical, _shipped(decision)))
    useful = [
        each
        for each in measurements
        if (shipped := configs.get(_case(each)))
        and (each.status in HARMFUL or canonical(each.config) in shipped)
    ]
    without = [each for each in decisions if not _has_winner(each, found)]
    binaries = {id(binary): binary for variants in found.values() for binary in variants.values()}
    return Contents(
        useful, [*binaries.values(), *tritons], without + Wanted(decisions).without_binary(tritons)
    )


def _has_winner(decision: StoredDecision, found: Mapping[str, Mapping[str, Binary]]) -> bool:
    """The variant must match too, since with `constants` one config has a binary for each problem."""
    variant = decision.note("binary", list)[:1]
    return all(
        name.text() in found and all(str(each) in found[name.text()] for each in variant)
        for name in _binary_name(decision, decision.config)
    )


def _case(record: Measurement | StoredDecision) -> str:
    return canonical([record.kernel, record.device, list(record.build), record.problem])


def _shipped(decision: StoredDecision) -> Iterator[Config]:
    yield decision.config
    yield from (config for config, _ in decision.alternatives)


def _binary_name(decision: StoredDecision, config: Config) -> Iterator[_Name]:
    """The build and config that a binary is found by. It yields nothing if the kernel is not compiled."""
    compiled: Any = decision.notes.get("compiled")
    if compiled is True:
        yield _Name(list(decision.build), config)
    elif isinstance(compiled, Mapping) and (build := compiled.get(str(config.get(SOLVER)))):
        yield _Name(build, {name: value for name, value in config.items() if name != SOLVER})
