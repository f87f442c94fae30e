"""The fused-MoE and block-FP8 configs of vLLM and SGLang: a config for each token count.

The file's name says the rest. It starts with E and N for a mixture of experts, and N and K for a matmul.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

from tunewell.core.device import device_of_key
from tunewell.core.records import Problem, StoredDecision
from tunewell.formats.compression import uncompressed
from tunewell.formats.documents import Document, dumps
from tunewell.formats.export import POSITION, Export, Files, in_order, note, position
from tunewell.formats.input_file import InputFile
from tunewell.store.codec import Invalid, Record, shown
from tunewell.store.identity import sorted_text

BLOCK_FP8 = "block-fp8"

_OWN = "fused_moe"
_VERSION = "triton_version"
_SIGN = re.compile(r'"[0-9]+"\s*:\s*\{')
_NAME = re.compile(r"((?:E=[0-9]+|N=[0-9]+,K=[0-9]+),.*?)(_down)?\.json")
_COMMA = re.compile(r",(?=\w+=)")
_SIZES = re.compile(r"([0-9]{1,18})|\[[0-9]{1,18}(?:, ?[0-9]{1,18})*\]")
_FIELD_ORDER = ["E", "N", "K", "device_name", "dtype", "block_shape", "per_channel_quant"]
_WHOLE = frozenset({int, bool})
_NEEDED = {"BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K"}


def detect(source: InputFile) -> bool:
    if is_named_so(source.name) and source.head.lstrip().startswith("{"):
        return True
    return source.is_object_with(*_NEEDED, "num_warps") and bool(_SIGN.search(source.head))


def is_named_so(name: str) -> bool:
    return name.startswith(("E=", "N=")) and name.endswith(".json")


def read(source: InputFile) -> Iterator[Record]:
    if type(top := Document(source).value(report_repeats=True)) is not dict:
        raise source.fault("the top level", "it must map token counts to configs. Restore the file")
    name, build = source.name, source.build
    device, fields = _meaning(name)
    if not fields:
        source.remark(
            f"{source.path}: its name does not start E=...,N=... or N=...,K=..., so only M is known."
        )
    own: dict[str, Any] = {"name": name, "folder": source.subfolder} if fields else {}
    counts: dict[int, dict[str, Any]] = {}
    for key, config in top.items():
        if not (key.isdecimal() and len(key) < 19):
            if key != _VERSION and type(config) is dict and config.keys() & _NEEDED:
                source.report(source.fault(f"{key!r:.40}", "is no token count. Correct or remove it"))
            else:
                own.setdefault("others", {})[key] = config
        elif type(config) is not dict or not config:
            cause = f"a config must be an object of parameters, not {shown(config)}. Correct or remove it"
            source.report(source.fault(f'"{key}"', cause))
        elif not _WHOLE.issuperset(map(type, config.values())) and (cause := _bad_size(config)):
            source.report(source.fault(f'"{key}"', f"{cause}. Correct it"))
        elif counts.setdefault(int(key), config) is not config:
            source.report(source.fault(f'"{key}"', "repeats a token count. Remove one of them"))
    own["parameters"] = list(next(iter(counts.values()), ()))
    notes, new = {_OWN: own}, tuple.__new__
    decisions = [
        new(StoredDecision, ("", device, build, "", {"M": count, **fields}, config, None, "", "", notes))
        for count, config in counts.items()
    ]
    # Of two counts that are as near, the tools take the earlier.
    if not all(map(operator.lt, counts, list(counts)[1:])):
        decisions = [each._replace(notes={**notes, POSITION: at}) for at, each in enumerate(decisions)]
    return iter(decisions)


def _bad_size(config: dict[str, Any]) -> str:
    for name in sorted(config.keys() & {*_NEEDED, "GROUP_SIZE_M", "num_warps", "num_stages"}):
        if type(size := config[name]) is not int and not (type(size) is float and size.is_integer()):
            return f"{name} must be a whole number, not {shown(size)}"
    return ""


def _meaning(name: str) -> tuple[str, Problem]:
    """The device, and the fields of the problem, that a file's name gives."""
    if not (parts := _NAME.fullmatch(name)) or not name.isprintable():
        return "", {}
    device, fields = "", dict[str, Any]()
    for part in _COMMA.split(parts[1]):
        field, _, text = part.partition("=")
        if field == "device_name":
            device = text
        elif sizes := _SIZES.fullmatch(text):
            fields[field] = int(text) if sizes[1] else list(map(int, text[1:-1].split(",")))
        else:
            fields[field] = True if text == "True" else text
    fields.pop("M", None)
    if parts[2]:
        fields["down"] = True
    return device, fields


def export(export: Export) -> Files:
    if export.decisions and all(_is_matmul(_upper(each.problem)) for each in export.decisions):
        export.name = BLOCK_FP8
    groups: dict[str, list[tuple[StoredDecision, int]]] = {}
    names: dict[object, str] = {}

    def spell(decision: StoredDecision) -> tuple[object, tuple[str, int]]:
        count, fields = _split(decision)
        own = note(decision, _OWN)
        if (key := (decision.device, sorted_text([fields, own.get("name"), own.get("folder")]))) not in names:
            names[key] = _place(export, decision, fields)
        # One file takes a shape's decisions whatever their spelling and folder were.
        place = names[key] if export.is_folder else sorted_text([decision.device, fields])
        return (place, count), (place, count)

    entries = export.entries(spell)
    for decision, (place, count) in entries:
        groups.setdefault(place, []).append((decision, count))
    kernels = sorted({decision.kernel for decision, _ in entries} - {""})
    if len(kernels) > 1:
        raise export.refusal(f"it is for one kernel, not {', '.join(kernels[:5])}. Choose one with --kernel")
    if not groups:
        raise export.refusal("there is no decision to write")
    if not export.is_folder:
        _check_single_file(export, [group[0][0] for group in groups.values()])
    export.lose_timings()
    export.lose_provenance(export.decisions, lambda each: _OWN in each.notes)
    tables = {place: _table(export, group) for place, group in groups.items()}
    _check_partners(export, tables)
    return {place: (dumps(table, indent=4) + "\n").encode() for place, table in tables.items()}


def _split(decision: StoredDecision) -> tuple[int, Problem]:
    """The token count, and the rest of the problem."""
    if _OWN not in decision.notes and not decision.config.keys() >= _NEEDED:
        raise Invalid("a config without BLOCK_SIZE_M, BLOCK_SIZE_N and BLOCK_SIZE_K")
    if _bad_size(decision.config):
        raise Invalid("a config whose sizes are not whole numbers")
    fields = _upper(decision.problem)
    count = fields.pop("M", None)
    if type(count) is not int or not 0 <= count < 10**18 or not decision.config:
        raise Invalid("a problem without the token count M")
    return count, fields


def _upper(problem: Problem) -> Problem:
    """The sizes under the capitals that the tools give them."""
    return {
        name.upper() if name in ("m", "e", "n", "k") and name.upper() not in problem else name: value
        for name, value in problem.items()
    }


def _place(export: Export, decision: StoredDecision, fields: Problem) -> str:
    """The file's path in a folder. A database is inert, so nothing in it may lead outside."""
    own = note(decision, _OWN)
    name, folder = own.get("name"), own.get("folder")
    if type(name) is not str or _meaning(name) != (decision.device, fields):
        name = _name(decision.device, fields)
    place = f"{folder}/{name}" if folder and type(folder) is str else name
    if export.is_folder:
        if not (decision.device and "N" in fields and fields.keys() & {"E", "K"}):
            raise Invalid("a decision without the device and the E and N, or N and K, that name its file")
        is_inside = all(part and not part.startswith(".") for part in place.split("/"))
        is_a_name = "/" not in name and "\\" not in place and place.isprintable() and len(name.encode()) < 256
        if not (is_inside and is_a_name and _meaning(name) == (decision.device.replace(" ", "_"), fields)):
            raise Invalid("a device or problem that makes no file name")
        if _is_matmul(fields) and name != own.get("name") and not fields.keys() >= {"dtype", "block_shape"}:
            export.say(
                "vLLM and SGLang look for a matmul's file by its dtype and block_shape too, so add those"
            )
        if device_of_key(decision.device):
            export.say(f"put the GPU's name as PyTorch gives it in place of {decision.device} in the names")
    return place


def _is_matmul(fields: Problem) -> bool:
    return "K" in fields and "E" not in fields


def _name(device: str, fields: Problem) -> str:
    parts = in_order(dict(sorted(fields.items())) | {"device_name": device.replace(" ", "_")}, _FIELD_ORDER)
    ending = "_down.json" if parts.pop("down", False) else ".json"
    # vLLM's spelling of a list. SGLang's is kept for the records that came from its files.
    spelt = (
        f"{name}={sorted_text(value) if type(value) is list else value}" for name, value in parts.items()
    )
    return ",".join(spelt) + ending


def _check_single_file(export: Export, firsts: list[StoredDecision]) -> None:
    names = [_place(export, each, _split(each)[1]).rpartition("/")[2] for each in firsts[:2]]
    if len(firsts) > 1:
        raise export.refusal(
            f"a file holds one device and shape, and there are {len(firsts):,}, such as {names[0]} and "
            f"{names[1]}. Name a folder, which gets a file for each"
        )
    device, fields = firsts[0].device, _split(firsts[0])[1]
    if (device or fields) and _meaning(uncompressed(export.path.name)) != (device.replace(" ", "_"), fields):
        export.say(f"only a file's name holds its device and shape, so name it {names[0]}")


def _table(export: Export, group: list[tuple[StoredDecision, int]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for decision, _ in group:
        if type(others := note(decision, _OWN).get("others")) is dict:
            table |= {name: value for name, value in others.items() if not name.isdecimal()}
    if table.pop(_VERSION, None) is not None:
        export.say(f"{_VERSION} is left out, since SGLang and older vLLM fail on it")
    for decision, count in sorted(group, key=lambda pair: (position(pair[0]), pair[1])):
        table[str(count)] = in_order(decision.config, note(decision, _OWN).get("parameters"))
    return table


def _check_partners(export: Export, tables: dict[str, dict[str, Any]]) -> None:
    for place, down in tables.items():
        up = tables.get(place.removesuffix("_down.json") + ".json", {})
        for count in sorted(filter(str.isdecimal, down.keys() & up.keys()), key=int):
            if down[count].get("BLOCK_SIZE_M") != up[count].get("BLOCK_SIZE_M"):
                export.say(
                    f"SGLang needs {place} and its partner to agree on BLOCK_SIZE_M, but M={count} does not"
                )
                break
