"""Chooses the Triton binaries of a bundle, and compiles those that a home holds only as drafts."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tunewell.core.device import host_device
from tunewell.core.records import StoredDecision, canonical
from tunewell.toolchain.binaries import Binary
from tunewell.toolchain.commands import in_parallel

# What a manifest says of each binary, with its type.
_FIELDS: dict[str, Any] = {
    "triton": str,
    "variant": str,
    "needs": list,
    "kernel": str,
    "build": list | None,
    "config": dict | None,
    "for_checks": bool,
    "arch": str,
}


def is_tritons(binary: Binary) -> bool:
    return "triton" in binary.about


class Wanted:
    """What some decisions need."""

    def __init__(self, decisions: Iterable[StoredDecision]) -> None:
        self._decisions: dict[str, list[StoredDecision]] = {}
        self._configs: dict[str, dict[str, set[str]]] = {}  # By kernel and build, then by device.
        for each in filter(_is_for_triton, decisions):
            name = canonical([each.kernel, list(each.build)])
            self._decisions.setdefault(name, []).append(each)
            configs = [each.config, *(config for config, _ in each.alternatives)]
            self._configs.setdefault(name, {}).setdefault(each.device, set()).update(map(canonical, configs))

    def __contains__(self, binary: Binary) -> bool:
        about, name = binary.about, _build_name(binary.about)
        is_for_all = about["config"] is None or about["for_checks"]
        return any(
            is_for_all or canonical(about["config"]) in configs
            for device, configs in self._configs.get(name, {}).items()
            if suits(about["arch"], device)
        )

    def without_binary(self, binaries: Iterable[Binary]) -> list[StoredDecision]:
        """The decisions whose winner has none."""
        arches: dict[tuple[str, str], set[str]] = {}
        for about in (each.about for each in binaries if is_tritons(each)):
            arches.setdefault((_build_name(about), canonical(about["config"])), set()).add(about["arch"])
        return [
            each
            for name, decisions in self._decisions.items()
            for each in decisions
            if not any(suits(arch, each.device) for arch in arches.get((name, canonical(each.config)), ()))
        ]


def suits(arch: str, device: str) -> bool:
    """Whether a device's key names this architecture."""
    return re.search(rf"(^|-){re.escape(arch)}([-_]|$)", device) is not None


def _build_name(about: Mapping[str, Any]) -> str:
    return canonical([about["kernel"], about["build"]])


def _is_for_triton(decision: StoredDecision) -> bool:
    about = decision.note("about", dict)
    return str(about.get("compiler")).startswith("Triton ") and str(about.get("target")).startswith("GPU")


def select(
    decisions: Sequence[StoredDecision], named: Iterable[Sequence[Binary]], home: Sequence[Binary]
) -> list[Binary]:
    """The binaries and drafts of the decisions, and those of kernels that have nothing to decide.

    Those kernels come from each place that the user `named`. This machine's `home` may hold other projects'
    too, so it gives only the kernels of a program that also ran one of the decisions.
    """
    wanted, tuned = Wanted(decisions), {each.kernel for each in decisions}
    places = [list(filter(is_tritons, each)) for each in (*named, home)]
    chosen = [each for place in places for each in place if each in wanted]
    programs = {each.about.get("program") for each in chosen}
    places[-1] = [each for each in places[-1] if each.about["program"] in programs]
    for place in places:
        untuned = [each for each in place if each.about["config"] is None]
        chosen += _current([each for each in untuned if each.about["kernel"] not in tuned])
    return chosen


def _current(binaries: Sequence[Binary]) -> list[Binary]:
    """A home also keeps those of a kernel's earlier texts. It lists the most recently used last."""
    latest = {each.about["kernel"]: each.about.get("revision") for each in binaries}
    return [each for each in binaries if each.about.get("revision") == latest[each.about["kernel"]]]


class Finished(NamedTuple):
    binaries: list[Binary]
    other_triton: list[str]  # The kernels whose drafts need another Triton than this machine's.
    failed: dict[str, str]  # For a kernel of which a draft did not compile, the reason.


def finish(chosen: Sequence[Binary], announce: Callable[[int], None]) -> Finished:
    """Compiles each draft that is not among the binaries already. `announce` is told how many there are."""
    made = [each for each in chosen if each.about["triton"] == "binary"]
    images = {each.about["variant"]: each.image for each in made}
    abouts, other_triton = [each.about for each in made], set()
    jobs: dict[str, Callable[[], bytes]] = {}
    for draft in (each for each in chosen if each.about["triton"] == "draft"):
        if missing := set(draft.about["variants"]) - images.keys():
            if (own := _jobs(draft)) is None:
                other_triton.add(draft.about["kernel"])
            jobs |= {name: job for name, job in (own or {}).items() if name in missing}
        abouts += [{**draft.about, "triton": "binary", "variant": name} for name in draft.about["variants"]]
    if jobs:
        announce(len(jobs))
    guarded = [functools.partial(_image_or_reason, job) for job in jobs.values()]
    outcomes = dict(zip(jobs, in_parallel(guarded, host_device().units), strict=True))
    images |= {name: each for name, each in outcomes.items() if isinstance(each, bytes)}
    failed = {
        about["kernel"]: reason
        for about in abouts
        if isinstance(reason := outcomes.get(about["variant"]), str)
    }
    listed = {canonical(entry := {name: about[name] for name in _FIELDS}): entry for about in abouts}
    binaries = [
        Binary(images[each["variant"]], each) for each in listed.values() if each["variant"] in images
    ]
    return Finished(binaries, sorted(other_triton), failed)


def require_fields(about: Mapping[str, Any]) -> None:
    """For a manifest's entry. Raises `ValueError` or `KeyError`."""
    if about["triton"] != "binary" or not all(isinstance(about[name], _FIELDS[name]) for name in _FIELDS):
        raise ValueError("a Triton binary is described wrongly")


def _jobs(draft: Binary) -> dict[str, Callable[[], bytes]] | None:
    """None if this machine does not have the Triton that wrote it."""
    try:
        from tunewell.toolchain.triton_drafts import Draft
    except ImportError:
        return None
    read = Draft(draft.image)
    return read.jobs() if read.suits_this_triton() else None


def _image_or_reason(job: Callable[[], bytes]) -> bytes | str:
    try:
        return job()
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
