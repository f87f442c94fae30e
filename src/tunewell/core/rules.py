"""The rules file: settings by kernel name, in TOML. It is data, and nothing in it is imported or run."""

from __future__ import annotations

import fnmatch
import functools
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.core.errors import Error, RulesError, did_you_mean
from tunewell.core.options import Options, after_configure, parsed, path_list
from tunewell.core.records import NOTHING
from tunewell.core.state import tally

_LARGEST_FILE = 1 << 20
_MOST_CONFIGS = 4096
_MOST_OFFERED = 64
_SETTING_FIELDS = ("config", "space")  # These name parameters, where the others name arguments.
_NAMING_FIELDS = ("key", "bucket", "scratch", *_SETTING_FIELDS)
_PATH_OPTIONS = ("home", "store", "databases", "selectors")
_EXAMPLE = '[kernels."my.module.kernel"]'


class Rule(NamedTuple):
    """What all the entries that match one kernel say of it."""

    key: list[str] | None = None
    bucket: Mapping[str, str] = NOTHING
    scratch: Collection[str] = ()
    config: Mapping[str, Any] = NOTHING
    space: Mapping[str, list[Any]] = NOTHING
    do_bench: bool = True
    adopt: bool = True
    options: Mapping[str, Any] = NOTHING


NO_RULE = Rule()


class Signature(NamedTuple):
    """The names in a kernel that a rule can refer to."""

    name: str
    arguments: Collection[str]
    parameters: Collection[str]  # What a config can set.
    key: Collection[str] | None  # None for a plain `triton.jit` kernel, which declares no key or configs.

    def names_for(self, field: str) -> Collection[str]:
        return self.parameters if field in _SETTING_FIELDS else self.arguments


# A finder gives the kernels of one kind that this process has loaded, and whose names pass a test.
finders: set[Callable[[Callable[[str], object]], Iterable[Signature]]] = set()


class Rules:
    def __init__(self, path: Path, entries: Mapping[str, Mapping[str, Any]]) -> None:
        self.path, self.entries = path, entries
        self._fitting: set[str] = set()  # The patterns whose entries have been held against their kernels.
        self._is_first_use = True

    def gives_configs(self, name: str | None = None) -> bool:
        """Whether an entry for this kernel, or with no name any entry, has a space or a pin."""
        patterns = self.entries if name is None else self._matching(name)
        return any(field in self.entries[pattern] for pattern in patterns for field in _SETTING_FIELDS)

    def rule_for(self, name: str, signature: Callable[[], Signature]) -> Rule:
        """Raises `RulesError` if an entry does not fit this kernel, or the others that are loaded."""
        try:
            return self._rule_for(name, signature)
        except RulesError as error:
            tally("misruled", name, reason=str(error))  # Its traceback may be lost among a program's output.
            raise

    def _rule_for(self, name: str, signature: Callable[[], Signature]) -> Rule:
        patterns = self._matching(name)
        own = [signature()] if patterns else []
        if self._is_first_use or not self._fitting.issuperset(patterns):
            self._require_fit([*own, *(each for find in list(finders) for each in find(self._matching))])
            self._is_first_use = False
        rule = NO_RULE
        for pattern in patterns:
            rule = _with_entry(rule, self.entries[pattern], own[0])
            tally("matched", pattern)
        if name in self.entries and (key := own[0].key) is not None:
            self._require_effect(name, self.entries[name], key if rule.key is None else rule.key)
        return rule

    def _matching(self, name: str) -> list[str]:
        return [pattern for pattern in self.entries if _matches(pattern, name)]

    def _require_fit(self, kernels: Sequence[Signature]) -> None:
        for pattern in (each for each in self.entries if each not in self._fitting):
            if covered := [each for each in kernels if _matches(pattern, each.name)]:
                plain = [each for each in covered if each.key is None]
                for field in _NAMING_FIELDS:
                    self._require_names(pattern, field, plain if field == "space" else covered)
                self._fitting.add(pattern)

    def _require_names(self, pattern: str, field: str, kernels: Sequence[Signature]) -> None:
        """A pattern may cover kernels that lack a name, so long as it covers one that has it."""
        known = [name for each in kernels for name in each.names_for(field)]
        for name in self.entries[pattern].get(field, ()) if kernels else ():
            if name not in known:
                kind = "parameter" if field in _SETTING_FIELDS else "argument"
                has_others = any(each.name != kernels[0].name for each in kernels)
                also = ", or of any other loaded kernel that matches" if has_others else ""
                raise RulesError(
                    f"{_place(self.path, pattern)}: `{field}` names {name!r}, which is no {kind} of "
                    f"{kernels[0].name}{also}. {did_you_mean(name, known[:_MOST_OFFERED])}"
                )

    def _require_effect(self, name: str, entry: Mapping[str, Any], key: Collection[str]) -> None:
        """For an entry that names one kernel in full, which has configs and a key of its own."""
        if "space" in entry:
            raise RulesError(
                f"{_place(self.path, name)}: `space` is for a plain triton.jit kernel, and this one has its "
                "own configs. Remove it, or pin one with `config`."
            )
        if outside := [each for each in entry.get("bucket", ()) if each not in key]:
            raise RulesError(
                f"{_place(self.path, name)}: `bucket` names {outside[0]!r}, which is not in the kernel's "
                f"key, so all its values share a decision already. To tell them apart, add "
                f"key = {[*key, *outside]}."
            )


def _matches(pattern: str, name: str) -> bool:
    return pattern == name or fnmatch.fnmatchcase(name, pattern)


def _with_entry(rule: Rule, entry: Mapping[str, Any], kernel: Signature) -> Rule:
    """The entry wins, field by field. Buckets and options add up. Names that the kernel lacks are dropped."""
    fields = dict(entry)
    for field in _NAMING_FIELDS:
        if given := fields.pop(field, None):
            names = [name for name in given if name in kernel.names_for(field)]
            if names and (field != "space" or kernel.key is None):
                fields[field] = {name: given[name] for name in names} if isinstance(given, dict) else names
        elif given is not None:
            fields[field] = given
    if fields.get("space"):
        fields["config"] = NOTHING
    for field in "bucket", "options":
        fields[field] = {**getattr(rule, field), **fields.get(field, {})}
    return rule._replace(**fields)


@functools.cache
def read_rules(path: Path) -> Rules:
    """A process reads a file once, and again after `tw.configure`."""
    import tomllib

    from tunewell.core.text import decoded

    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise RulesError(f"{path}: {error.strerror}. Check the path of the rules file.") from None
    if len(data) > _LARGEST_FILE:
        raise RulesError(f"{path}: is over the limit of {_LARGEST_FILE >> 20} MiB for a rules file.")
    try:
        document = tomllib.loads("\n".join(decoded(data).splitlines()))
    except ValueError as error:
        raise RulesError(f"{path}: is not TOML: {error}. An entry starts as {_EXAMPLE}.") from None
    except RecursionError:
        raise RulesError(f"{path}: is nested too deep. A rule needs two levels at most.") from None
    entries = document.pop("kernels", {})
    if document or not isinstance(entries, dict):
        cause = f"has {next(iter(document))!r} outside any entry" if document else "`kernels` is no table"
        raise RulesError(f"{path}: {cause}. Put each setting under a heading such as {_EXAMPLE}.")
    return Rules(path, {pattern: _entry(path, pattern, fields) for pattern, fields in entries.items()})


after_configure.append(read_rules.cache_clear)


def _place(path: Path, pattern: str) -> str:
    return f'{path}: [kernels."{pattern}"]'


def _entry(path: Path, pattern: str, given: object) -> dict[str, Any]:
    """The entry's checked fields, with its options gathered under `options`."""
    place = _place(path, pattern)
    if not isinstance(given, dict):
        raise RulesError(f"{path}: `kernels` has {pattern!r}, which is no entry. One starts as {_EXAMPLE}.")
    entry: dict[str, Any] = {"options": {}}
    for field, value in given.items():
        if field in _FIELDS:
            is_valid, expected = _FIELDS[field]
            if not is_valid(value):
                raise RulesError(f"{place}: `{field}` must be {expected}, not {value!r:.200}.")
            entry[field] = value
        elif field in _OPTIONS:
            try:
                entry["options"] |= parsed({field: _located(field, value, path.parent)}, "`{}`")
            except Error as error:
                raise RulesError(f"{place}: {error}") from None
        else:
            advice = did_you_mean(field, [*_FIELDS, *_OPTIONS])
            if isinstance(value, dict):
                guess = f"{advice} " if advice.startswith("Did") else ""
                advice = f"{guess}A pattern with dots needs quotes, as in {_EXAMPLE}."
            raise RulesError(f"{place}: there is no field {field!r}. {advice}")
    warps = [*entry.get("space", {}).get("num_warps", ()), entry.get("config", {}).get("num_warps", 1)]
    if wrong := [each for each in warps if type(each) is not int or each.bit_count() != 1 or each < 0]:
        raise RulesError(f"{place}: `num_warps` must be a power of two, not {wrong[0]!r:.200}.")
    if entry.get("config") and entry.get("space"):
        raise RulesError(f"{place}: has both `config` and `space`. Keep `config` to pin, or `space` to tune.")
    return entry


def _located(option: str, value: Any, folder: Path) -> Any:
    """A path is taken from the rules file's folder, so that it means the same in every process."""
    if option not in _PATH_OPTIONS or not value:
        return value
    if isinstance(value, str) and option in ("home", "store"):
        return folder / os.path.expanduser(value)
    return [folder / os.path.expanduser(each) if isinstance(each, str) else each for each in path_list(value)]


def _is_list(value: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _is_table(value: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(is_item, value.values()))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


def _is_names(value: Any) -> bool:
    return _is_list(value, lambda each: isinstance(each, str))


def _is_space(value: Any) -> bool:
    has_lists = _is_table(value, lambda each: _is_list(each, _is_scalar))
    return has_lists and 0 < math.prod(map(len, value.values())) <= _MOST_CONFIGS


_SWITCH = (lambda value: isinstance(value, bool), "true or false")
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "key": (_is_names, 'a list of arguments, such as ["n"]'),
    "bucket": (lambda value: _is_table(value, lambda each: each == "pow2"), 'a table such as { n = "pow2" }'),
    "scratch": (_is_names, 'a list of arguments, such as ["workspace"]'),
    "config": (lambda value: _is_table(value, _is_scalar), "a table such as { BLOCK = 64 }"),
    "space": (_is_space, f"a table such as {{ num_warps = [2, 4] }}, of 1 to {_MOST_CONFIGS:,} configs"),
    "do_bench": _SWITCH,
    "adopt": _SWITCH,
}
_OPTIONS = [name for name in Options._fields if name != "rules"]
