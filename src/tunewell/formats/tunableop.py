"""PyTorch's TunableOp results: validator lines, then a winning solution for each operator and shape."""

from __future__ import annotations

import csv
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tunewell.core.records import NOTHING, Build, Measurement, Problem, StoredDecision, canonical, digest
from tunewell.core.state import lazy
from tunewell.formats.cells import Ambiguous, mark_shown_by, read_number
from tunewell.formats.compression import uncompressed
from tunewell.formats.export import POSITION, Export, Files
from tunewell.formats.input_file import SIGN_WITHIN, InputFile, LeftOut
from tunewell.store.codec import NO_BUILD, Invalid, Record
from tunewell.store.identity import Memo, PerObject

_VALIDATORS = "tunableop_validators"
_TAIL = "tunableop_tail"  # What follows the solution, where that is not just a time.
_DEVICE, _REQUIRED = "GCN_ARCH_NAME", "PT_VERSION"
ORDINAL = "%d"  # In a file's name, PyTorch puts the GPU's ordinal in its place.
_GPUS_IN_A_NODE = 8

_SIGN = re.compile(
    r'(?:^|\r)[ "]*(?:Validator[ "]*([,;\t|])[ "]*\w+[ "]*\1'
    r'|\w{1,80}TunableOp\w{0,200}[ "]*([,;\t|])[ "]*[nt]{2}_)',
    re.MULTILINE | re.IGNORECASE,
)
_N = "(0|[1-9][0-9]{0,17})"
_SIGNATURE = re.compile(
    rf"([a-zA-Z]{{2}})_{_N}_{_N}_{_N}(?:_B_{_N})?(?:_ld_{_N}_{_N}_{_N})?(?:_([a-zA-Z]\S*))?", re.ASCII
)
_GEMM = re.compile(r"[a-zA-Z]{2}(?:_[0-9]+){3}(?:_|$)")
_TIME = re.compile(r"[0-9]+[.,][0-9]+(?:[eE][-+]?[0-9]+)?")
_OPERATOR = re.compile(r"[A-Za-z_][\w:<>.\- ]*")
# Where no solution ran, PyTorch still writes a line: `Default`, with an infinite time.
_FAILED = re.compile(r"[-+]?(?:inf|infinity|nan)(?=,|$)", re.IGNORECASE)
_NO_TIME = re.compile(rf"[-+]?0*+[.,]?0*+|{_FAILED.pattern}", re.IGNORECASE)
# The format has no quoting, so nothing can make such text harmless. A spreadsheet may split at `;` too.
_UNSAFE = re.compile(r'(?:^|[,;|])\s*(?:["=@\uff1d]|[-+](?![0-9.]+(?:e[-+]?[0-9]+)?(?:,|$)))')


def detect(source: InputFile) -> bool:
    return bool(_SIGN.search(source.head, 0, SIGN_WITHIN))


def read(source: InputFile) -> Iterator[Record]:
    return _Reader(source).records()


def validated(records: Iterable[Record], validators: Mapping[str, str]) -> Iterator[Record]:
    """`records`, with these validators given to those that have none."""
    pairs, device, build = _identity(validators)
    for each in records:
        if not _validators_of(each):
            each = each._replace(
                device=each.device or device,
                build=each.build if any(each.build) else build,
                notes={**each.notes, _VALIDATORS: pairs},
            )
        yield each


def _identity(validators: Mapping[str, str]) -> tuple[list[list[str]], str, Build]:
    """The versions stand for the toolchain, so results under different ones never share a key."""
    versions = [text for pair in sorted(validators.items()) if pair[0] != _DEVICE for text in pair]
    build = Build(toolchain=digest(*versions)) if versions else NO_BUILD
    return list(map(list, validators.items())), validators.get(_DEVICE, ""), build


class _Reader:
    def __init__(self, source: InputFile) -> None:
        self._source, self._lines = source, source.split_lines()
        sign = _SIGN.search(source.head)
        self._delimiter = (sign[1] or sign[2]) if sign else ","
        self._validators: dict[str, str] = {}
        self._first_line = 0

    def records(self) -> Iterator[Record]:
        self._read_validators()
        pairs, device, build = _identity(self._validators)
        shared = {_VALIDATORS: pairs}
        numbers = Memo(int)
        # What a careful reading has accepted once, so that the like of it can take the short way.
        operators: dict[str, tuple[str, str, dict[str, object]]] = {}
        configs = Memo(_plain_config)
        count, is_plain = 0, self._delimiter == ","
        match, new, infinity = _SIGNATURE.fullmatch, tuple.__new__, math.inf
        time_ms: Any
        for number, line in enumerate(self._lines, 1):
            tail = None
            try:
                operator, signature, solution, spelt = line.split(",")
                kernel, transposes, seen = operators[operator]
                config, time_ms, parts = configs[solution], float(spelt), match(signature)
                if not (parts and is_plain and 0 < time_ms < infinity):
                    raise ValueError
            except (ValueError, KeyError):
                try:
                    if (result := self._result(number, line)) is None:
                        continue
                except Invalid as cause:
                    self._source.report(self._source.fault(number, f"{cause}. Correct or remove the line"))
                    continue
                operator, signature, solution, time_ms, tail = result
                kernel, transposes, seen = operators.setdefault(
                    operator, (operator, _transposes(operator), {})
                )
                config, parts = configs.setdefault(solution, {"solution": solution}), match(signature)
            problem = _problem(parts, transposes, numbers) if parts else {"parameters": signature}
            if time_ms is None and tail and _FAILED.match(tail):
                notes = {_VALIDATORS: pairs, POSITION: count, _TAIL: tail}
                count += 1
                yield Measurement(kernel, device, build, problem, config, "launch_error", notes=notes)
                continue
            fields = kernel, device, build, problem, config, "ok", time_ms, None, NOTHING, "", "", shared
            yield new(Measurement, fields)
            if signature not in seen:
                seen[signature] = config
                notes = {_VALIDATORS: pairs, POSITION: count}
                if tail is not None:
                    notes[_TAIL] = tail
                count += 1
                yield new(
                    StoredDecision, (kernel, device, build, "", problem, config, time_ms, "", "", notes)
                )
            elif seen[signature] is not config:
                path = self._source.path
                self._source.remark(
                    f"{path}: line {number}: repeats a problem. As in PyTorch, the first wins."
                )

    def _read_validators(self) -> None:
        source = self._source
        for number, line in [pair for pair in enumerate(self._lines, 1) if "TunableOp_" not in pair[1]]:
            cells = self._cells(line) if "alidator" in line.lower() else []
            if not cells or cells[0].lower() != "validator":
                continue
            self._first_line = self._first_line or number
            if len(cells) < 3 or not cells[1]:
                source.report(source.fault(number, "it must be Validator,NAME,VALUE. Correct the line"))
                continue
            name, value = cells[1].strip(), ",".join(cells[2:])
            if (earlier := self._validators.setdefault(name, value)) != value:
                raise source.fault(
                    number,
                    f"the validator {name} is {value!r:.80} here but {earlier!r:.80} above. "
                    "Results made under different validators cannot share a file: split it",
                )
        if _REQUIRED not in self._validators:
            cause = f"there is no validator {_REQUIRED}, so PyTorch ignores the file. Restore its first lines"
            source.report(source.fault(1, cause, LeftOut))

    def _cells(self, line: str) -> list[str]:
        if '"' in line:
            try:
                cells = next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True))
            except csv.Error:
                cells = [line]
        else:
            cells = line.split(self._delimiter)
        # A spreadsheet pads every row to the widest.
        while cells and not cells[-1].strip():
            cells.pop()
        cells[:4] = map(str.strip, cells[:4])
        return cells

    def _result(self, number: int, line: str) -> tuple[str, str, str, float | None, str | None] | None:
        source, cells = self._source, self._cells(line)
        if not cells or cells[0].lower() == "validator":
            return None
        if number < self._first_line and not any(map(_SIGNATURE.fullmatch, cells[1:2])):
            source.remark(f"{source.path}: line {number}: is a heading, and is left out.")
            return None
        if len(cells) < 3 or not all(cells[:3]) or not _OPERATOR.fullmatch(cells[0]):
            raise Invalid(f"a result must be operator,parameters,solution,time, not {line[:80]!r}")
        if cause := _misfit(*cells[:3]):
            raise Invalid(f"the line has {cause}: {line[:80]!r}")
        if not "".join(cells[:3]).isprintable():
            raise Invalid("the line holds a control character")
        if len(cells) == 3 and number == len(self._lines) and len(self._cells(self._lines[number - 2])) > 3:
            raise Invalid("the last line has neither a time nor an end, so the file seems cut short")
        spelt, *rest = cells[3:] or [""]
        if rest and spelt.isdigit() and rest[0][:1].isdigit():
            raise Invalid(f"the time {spelt},{rest[0][:20]} has a decimal comma, where it needs a point")
        time_ms = None if _NO_TIME.fullmatch(spelt) else read_number(spelt, self._decimal_mark)
        if time_ms is None and _NO_TIME.fullmatch(spelt):
            tail = ",".join([spelt.replace(",", ".").lstrip("+-"), *rest])
            return cells[0], cells[1], cells[2], None, tail or None
        if time_ms is None or not 0 < time_ms < 1e290:
            raise Invalid(f"the time must be a number of milliseconds, not {spelt!r:.40}")
        return cells[0], cells[1], cells[2], float(time_ms), ",".join(rest) or None

    def _decimal_mark(self, text: str) -> str:
        if self._delimiter == "," and "." in text:
            return "."
        if len(self._marks) != 1:
            raise Ambiguous(f"nothing shows whether the time {text} has a decimal mark or a thousands mark")
        return next(iter(self._marks))

    @lazy
    def _marks(self) -> set[str]:
        times = (cell for line in self._lines[:100_000] for cell in self._cells(line)[3:4])
        return {mark for cell in times if (mark := mark_shown_by(cell))}


def _plain_config(solution: str) -> dict[str, str]:
    if not solution.replace("-", "_").isidentifier():
        raise ValueError
    return {"solution": solution}


def _misfit(operator: str, signature: str, solution: str) -> str:
    """What shows that a cell is damaged or missing, if anything does."""
    if "Gemm" in operator and "TunableOp" in operator and not _GEMM.match(signature):
        return "parameters that are not like a GEMM's, tn_64_64_64"
    return "a time in place of a solution" if _TIME.fullmatch(solution) else ""


def _transposes(operator: str) -> str:
    return operator[-2:].lower() if operator[-3:-2] == "_" else ""


def _problem(parts: re.Match[str], transposes: str, numbers: Mapping[str, int]) -> Problem:
    spelt, m, n, k, batch, lda, ldb, ldc, suffix = parts.groups()
    problem: Problem = {"m": numbers[m], "n": numbers[n], "k": numbers[k]}
    if batch:
        problem["batch"] = numbers[batch]
    if lda:
        problem["lda"], problem["ldb"], problem["ldc"] = numbers[lda], numbers[ldb], numbers[ldc]
    if spelt != transposes:  # The operator's name nearly always says it.
        problem["transposes"] = spelt
    if suffix:
        problem["suffix"] = suffix
    return problem


def names_for_each_gpu(path: Path) -> list[str]:
    """For a name with `%d`: those of a full node's GPUs, and any others that are there already."""
    before, _, after = path.name.partition(ORDINAL)
    pattern = re.compile(f"{re.escape(before)}[0-9]+{re.escape(after)}")
    present = filter(pattern.fullmatch, os.listdir(path.parent) if path.parent.is_dir() else ())
    return sorted({*(f"{before}{at}{after}" for at in range(_GPUS_IN_A_NODE)), *present})


def export(export: Export) -> Files:
    export.decisions += _unsolved(export)
    entries = export.entries(lambda decision: _entry(export, decision))
    lines = [
        ["Validator", *pair]
        for pair in _common_validators(export, [each for each in export.decisions if _is_result(each)])
    ]
    lines += [cells for _, cells in entries]
    for cells in lines[: -len(entries)]:
        _require_harmless(export, cells)
    winners = {(each.kernel, each.config["solution"], each.time_ms) for each, _ in entries}
    others = [
        each
        for each in export.measurements
        if (each.kernel, str(each.config.get("solution")), each.time_ms) not in winners
    ]
    export.cannot_hold("measurements other than the winners'", len(others))
    export.lose_provenance(export.decisions, lambda each: POSITION in each.notes)
    _check_name(export)
    return {"tunableop_results.csv": "".join(",".join(cells) + "\n" for cells in lines).encode()}


def _unsolved(export: Export) -> list[StoredDecision]:
    """The lines of problems for which nothing ran. Without them, PyTorch would search again."""
    failed = {
        (each.kernel, canonical(each.problem)): each
        for each in export.measurements
        if each.status != "ok" and _FAILED.match(str(each.notes.get(_TAIL)))
    }
    for solved in export.decisions if failed else ():
        failed.pop((solved.kernel, canonical(solved.problem)), None)
    return [StoredDecision(*each[:3], "", *each[3:5], notes=each.notes) for each in failed.values()]


def _check_name(export: Export) -> None:
    name = Path(uncompressed(export.path.name))
    if ORDINAL not in name.name and not name.stem[-1:].isdigit():
        export.say(
            f"PyTorch puts the GPU's ordinal into the name, so it looks for {name.stem}0{name.suffix} and "
            f"ignores this file. Name the output {name.stem}{ORDINAL}{name.suffix} to get one for each GPU"
        )


def _is_result(decision: StoredDecision) -> bool:
    return _VALIDATORS in decision.notes or decision.config.keys() == {"solution"}


def _entry(export: Export, decision: StoredDecision) -> tuple[object, list[str]]:
    if not _OPERATOR.fullmatch(decision.kernel):
        raise Invalid("a decision whose kernel is not an operator's name, such as GemmTunableOp_Half_TN")
    solution = decision.config.get("solution")
    if len(decision.config) != 1 or type(solution) is not str:
        raise Invalid("a config other than the name of one solution, such as solution=Gemm_Rocblas_21")
    cells = [decision.kernel, _signature(decision), solution]
    _require_harmless(export, cells)
    if cause := _misfit(*cells):
        raise Invalid(cause)
    if time_ms := decision.time_ms:
        cells.append(short if float(short := f"{time_ms:g}") == time_ms else repr(time_ms))
    if tail := decision.note(_TAIL, str):
        if not tail.isprintable() or _UNSAFE.search(tail):
            raise export.refusal(f"{tail!r:.80} could run as a formula or break its line")
        cells.append(tail)
    return (*cells[:2],), cells


def _signature(decision: StoredDecision) -> str:
    problem, transposes = decision.problem, _transposes(decision.kernel)
    if len(problem) == 1 and type(whole := problem.get("parameters")) is str:
        return whole
    get = problem.get
    text = f"{get('transposes', transposes)}_{get('m')}_{get('n')}_{get('k')}"
    text += f"_B_{get('batch')}" * ("batch" in problem)
    text += f"_ld_{get('lda')}_{get('ldb')}_{get('ldc')}" * ("lda" in problem)
    text += f"_{get('suffix')}" * ("suffix" in problem)
    parts = _SIGNATURE.fullmatch(text)
    if not parts or _problem(parts, "" if "transposes" in problem else transposes, Memo(int)) != problem:
        raise Invalid(
            "a problem other than a GEMM's m, n and k, with batch, lda, ldb and ldc where they apply"
        )
    return text


def _require_harmless(export: Export, cells: list[str]) -> None:
    for at, cell in enumerate(cells):
        splits = "," in cell and (at, cells[0]) != (2, "Validator")
        if splits or not cell or not cell.isprintable() or cell != cell.strip() or _UNSAFE.search(cell):
            raise export.refusal(
                f"{cell!r:.80} could run as a formula or break its line, and PyTorch reads no quotes"
            )


def _validators_of(record: Record) -> dict[str, str]:
    return _as_validators(record.notes.get(_VALIDATORS))


def _as_validators(pairs: Any) -> dict[str, str]:
    is_sound = type(pairs) is list and all(
        type(pair) is list and list(map(type, pair)) == [str, str] for pair in pairs
    )
    return dict(pairs) if is_sound else {}


def _validator_sets(decisions: list[StoredDecision]) -> list[dict[str, str]]:
    of = PerObject(_as_validators)
    return sorted({id(own := of(each.notes.get(_VALIDATORS))): own for each in decisions}.values(), key=list)


def _differences(sets: list[dict[str, str]]) -> str:
    values = {
        name: sorted({each.get(name, "absent") for each in sets})
        for name in dict.fromkeys(name for each in sets for name in each)
    }
    return "; ".join(f"{name} is {' or '.join(own[:5])}" for name, own in values.items() if len(own) > 1)


def differing_validators(decisions: list[StoredDecision]) -> str:
    """In words, how the decisions that have validators disagree on them. Empty if they do not."""
    return _differences(list(filter(None, _validator_sets(decisions))))


def _common_validators(export: Export, decisions: list[StoredDecision]) -> list[tuple[str, str]]:
    if not decisions:
        raise export.refusal("there is no decision to write")
    found = _validator_sets(decisions)
    if any(_REQUIRED not in each for each in found):
        raise export.refusal(
            f"some decisions have no validator {_REQUIRED}, without which PyTorch ignores a file. Give each "
            "pair of torch.cuda.tunable.get_validators() as --validator NAME=VALUE"
        )
    first = found[0]
    if differences := _differences(found):
        raise export.refusal(
            f"the results were made under different validators ({differences}), and PyTorch accepts a file "
            "only if all are its own. Merge only files that agree, or choose one GPU with --device"
        )
    if len(devices := sorted({each.device for each in decisions})) > 1:
        raise export.refusal(f"a file is for one device, not {', '.join(devices[:5])}. Choose with --device")
    if devices[0] != first.get(_DEVICE, ""):
        export.say(f"the device {devices[0]} is left out, since only the validators may name one")
    return list(first.items())
