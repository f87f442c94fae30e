"""MIOpen's find database: a line of timed solvers for each convolution. It is only read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from tunewell.core.records import NOTHING, Measurement, StoredDecision
from tunewell.formats.input_file import SIGN_WITHIN, InputFile
from tunewell.store.codec import NO_BUILD, Invalid, Record
from tunewell.store.identity import Memo

_N = "[0-9]{1,18}"
_SIZE, _AXES = f"{_N}-{_N}(?:-{_N})?", f"{_N}x{_N}(?:x{_N})?"
_START = f"({_N})-({_SIZE})-({_AXES})-({_N})-({_SIZE})-({_N})-"
_LINE = re.compile(rf"{_START}({_N}x[^=]*)=(.*)")
_SIGN = re.compile(rf"(?:^|\r)[ \t]*{_START}[^=\r\n]{{1,200}}=", re.MULTILINE)
_REST = re.compile(rf"({_AXES})-({_AXES})-({_AXES})-({_N})-(\w+(?:-\w+-\w+)?)-(\w+)-([FBW])(_\w+)?", re.ASCII)
_SUFFIXES = re.compile(rf"(?:_g({_N}))?(?:_ci([^_]+))?(?:_cw([^_]+))?(?:_co([^_]+))?(?:_(.*))?")
_DEVICE = re.compile(r"gfx[0-9a-f]+(?:_[0-9]+)?(?=\.)")
_KEY_FORM = "the key is not a convolution's, such as 64-56-56-3x3-64-56-56-8-1x1-1x1-1x1-0-NCHW-FP32-F"


def detect(source: InputFile) -> bool:
    return bool(_SIGN.search(source.head, 0, SIGN_WITHIN))


def read(source: InputFile) -> Iterator[Record]:
    device = found[0] if (found := _DEVICE.search(source.name)) else ""
    numbers, axes, rests = Memo(int), Memo(_axes), Memo(_rest_of_key)
    configs, details = Memo(_config), Memo(_details)
    decided: dict[str, StoredDecision] = {}
    match, new, infinity = _LINE.match, tuple.__new__, math.inf
    for number, line in enumerate(source.split_lines(), 1):
        try:
            if not (parts := match(line) or match(line := line.strip())):
                if not line.strip(",;"):  # A spreadsheet pads an empty row.
                    continue
                raise Invalid(_KEY_FORM if "=" in line else "a line must be key=records, but this has no =")
            channels, size, window, out_channels, out_size, batch, rest, records = parts.groups()
            problem = {
                "in_channels": numbers[channels],
                "in_size": (size := axes[size]),
                "filter": (window := axes[window]),
                "out_channels": numbers[out_channels],
                "out_size": (out_size := axes[out_size]),
                "batch": numbers[batch],
                **(rest := rests[rest]),
            }
            if not len(size) == len(window) == len(out_size) == len(rest["pad"]):
                raise Invalid("the key's sizes differ in their number of axes")
        except Invalid as cause:
            source.report(source.fault(number, f"{cause}. Correct or remove the line"))
            continue
        least, best = infinity, NOTHING
        for record in records.split(";"):
            try:
                try:
                    solver, _, values = record.partition(":")
                    spelt, _, detail = values.partition(",")
                    time_ms, notes, config = float(spelt), details[detail], configs[solver]
                except ValueError:
                    if not record.strip() and records.strip("; \t"):
                        continue
                    time_ms, notes, config = _older_record(record, configs)
            except ValueError:
                cause_of_fault = (
                    f"{record[:80]!r} is not solver:time,workspace,algorithm. Correct or remove it"
                )
                source.report(source.fault(number, cause_of_fault))
                continue
            if 0 < time_ms < infinity:
                if time_ms < least:
                    least, best = time_ms, config
                yield new(
                    Measurement,
                    ("", device, NO_BUILD, problem, config, "ok", time_ms, None, NOTHING, "", "", notes),
                )
            else:
                notes = {**notes, "miopen_time": f"{time_ms:g}"}
                yield Measurement("", device, NO_BUILD, problem, config, "ok", notes=notes)
        if best and ((key := line[: -len(records)]) not in decided or least < decided[key][6]):  # type: ignore[operator]
            decided[key] = new(
                StoredDecision, ("", device, NO_BUILD, "", problem, best, least, "", "", NOTHING)
            )
    yield from decided.values()


def _axes(text: str) -> list[int]:
    return list(map(int, text.replace("x", "-").split("-")))


def _rest_of_key(text: str) -> dict[str, Any]:
    if not (parts := _REST.fullmatch(text.rstrip())):
        raise Invalid(_KEY_FORM)
    pad, stride, dilation = map(_axes, parts.groups()[:3])
    suffixes = _SUFFIXES.fullmatch(parts[8] or "")
    if not suffixes or not len(pad) == len(stride) == len(dilation):
        raise Invalid(_KEY_FORM)
    layouts = parts[5].split("-")
    fields = {"pad": pad, "stride": stride, "dilation": dilation, "bias": int(parts[4])}
    fields |= {"layout": layouts[0] if len(set(layouts)) == 1 else parts[5], "dtype": parts[6]}
    fields |= {"direction": parts[7], "groups": int(suffixes[1] or 1)}
    optional = zip(("cast_in", "cast_weights", "cast_out", "suffix"), suffixes.groups()[1:], strict=True)
    return fields | {name: value for name, value in optional if value}


def _config(solver: str) -> dict[str, str]:
    if not solver.strip() or solver.lstrip().startswith("miopenConvolution"):
        raise ValueError
    return {"solver": solver.strip()}


def _details(text: str) -> dict[str, Any]:
    workspace, algorithm, *others = text.rstrip(", ").split(",")
    # A performance database has the same keys, but its records are all numbers.
    if not (algorithm := algorithm.strip())[:1].isalpha():
        raise ValueError
    notes = {
        "workspace": int(workspace) if workspace.isdecimal() else _whole(workspace),
        "algorithm": algorithm,
    }
    return notes | {"miopen_rest": ",".join(others)} if others else notes


def _whole(text: str) -> int:
    if not (number := float(text)).is_integer():
        raise ValueError
    return int(number)


def _older_record(record: str, configs: Memo[dict[str, str]]) -> tuple[float, dict[str, Any], dict[str, str]]:
    algorithm, _, values = record.strip().partition(":")
    if not algorithm.startswith("miopenConvolution"):
        raise ValueError
    solver, spelt, workspace, *others = values.split(",")
    return float(spelt), _details(",".join([workspace, algorithm, *others])), configs[solver]
