"""Triton's `<kernel>.autotune.json`: the timings of one problem. It is only read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tunewell.core.records import NOTHING, Measurement, Problem
from tunewell.formats.documents import NOT_FINITE, Document
from tunewell.formats.input_file import InputFile
from tunewell.formats.searches import as_number, milliseconds, with_decision
from tunewell.store.codec import Invalid, Record, shown

SUFFIX = ".autotune.json"

_WORDS = {"True": True, "False": False, "None": None}
_FAILED = {NOT_FINITE: "Infinity"}


def detect(source: InputFile) -> bool:
    return source.is_object_with("configs_timings")


def is_named_so(name: str) -> bool:
    return name.endswith(SUFFIX)


def read(source: InputFile) -> Iterator[Record]:
    top = Document(source).value()
    if (
        type(top) is not dict
        or type(top.get("key")) is not list
        or type(top.get("configs_timings")) is not list
    ):
        raise source.fault(
            "the top level", "key and configs_timings must be lists. Delete or restore the file"
        )
    name, build = source.name, source.build
    kernel = name.removesuffix(SUFFIX) if is_named_so(name) and name.isprintable() else ""
    # Triton writes its default of one block to a cluster, which a kernel's own space seldom names.
    drops_default = bool(source.names) and "num_ctas" not in source.names
    problem: Problem = {}
    measurements, new = [], tuple.__new__
    for index, pair in enumerate(top["configs_timings"]):
        try:
            try:
                options, timing = pair
                config = options.pop("kwargs")
                for option, value in options.items():
                    if value is not None:
                        config[option] = value
            except (ValueError, TypeError, KeyError, AttributeError):
                config = None
            if type(config) is not dict:
                raise Invalid(f"it must pair a config, which has kwargs, with a timing, not be {shown(pair)}")
            median = timing[0] if type(timing) is list and timing else timing
            time_ms = median if type(median) is float and 0 < median < 1e290 else milliseconds(median)
        except Invalid as cause:
            source.report(source.fault(f"configs_timings[{index}]", f"{cause}. Correct or remove it"))
            continue
        if drops_default and config.get("num_ctas") == 1:
            del config["num_ctas"]
        status = "ok" if time_ms or median != _FAILED else "launch_error"
        notes = {"triton_timing": timing} if status == "ok" else NOTHING
        fields = kernel, "", build, problem, config, status, time_ms, None, NOTHING, "", "", notes
        measurements.append(new(Measurement, fields))
    parameters = {name for each in measurements for name in each.config} if source.names else ()
    problem |= _problem(top["key"], [name for name in source.names if name not in parameters])
    return iter(with_decision(source, measurements))


def _problem(key: list[Any], names: Sequence[str]) -> Problem:
    """The file names nothing, so the values take the caller's `names` if there is one for each."""
    count = len(key)
    while count and str(key[count - 1]).startswith("torch."):
        count -= 1
    if len(names) != count:
        names = [f"key{at}" for at in range(count)]
    problem = dict(zip(names, map(_value, key), strict=False))
    for at, dtype in enumerate(key[count:]):
        problem[f"dtype{at}"] = dtype[len("torch.") :]
    return problem


def _value(spelt: Any) -> Any:
    return _WORDS.get(spelt, as_number(spelt)) if type(spelt) is str else spelt
