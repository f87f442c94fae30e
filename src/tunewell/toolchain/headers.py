"""Finds every header that a compiler would find today, without running one.

Conditionals are ignored, so the answer holds for every config, and costs a few milliseconds. A header
is recorded with each place that has it, and a missing one as missing: a new file that shadows another
or satisfies `__has_include` changes the answer too.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Sequence

from tunewell.core.errors import Error
from tunewell.core.records import digest
from tunewell.toolchain.c_text import bare, decode

MOST_HEADERS = 20_000

# Patterns are compiled when they are first used, which a source with no headers never pays for.
_DIRECTIVE = r"""(?x)(?:\#[ \t]*(?:include_next|include|import|embed)|__has_include(?:_next)?[ \t]*\()[ \t]*
        (?:"(?P<quoted>[^"\n]+)"|<(?P<angled>[^>\n]+)>|(?<=[ \t])(?P<macro>[A-Za-z_]\w*))"""
_SYSTEM_DIRECTIVE = rb"""include(?:_next)?[ \t(]*(["<])([^">\n]+)[">]"""
_SYSTEM_COMPUTED = rb"\n[ \t]*#[ \t]*include[ \t]+[A-Za-z_]"
_HEADER_NAME = r"[\w./+-]+\.(?:h|hh|hpp|hxx|inc|inl|def|cuh|c)\b"
_INCLUDED_BINARY = r'\.incbin\s*\\"([^"\\]+)\\"'


class Headers:
    """A source's own headers: those beside it or its headers, and in `quoted` and `angled` folders."""

    def __init__(
        self,
        text: str,
        folder: str,
        quoted: Sequence[str],
        angled: Sequence[str],
        forced: Iterable[str] = (),
        macro_values: Iterable[str] = (),
    ) -> None:
        self._quoted, self._angled = [*quoted, *angled], list(angled)
        self.texts: dict[str, str] = {}  # by path, in the order found
        self.bare_texts: dict[str, str] = {}
        self.names: dict[str, str] = {}  # by path: what the first `#include` of it said
        self.wanted: dict[str, None] = {}  # Names that the compiler's own folders may have.
        self._waiting = [(bare(text), folder)]
        for name in forced:
            self._follow(name, [os.getcwd(), *self._quoted])
        guesses = list(macro_values)
        computed_in: dict[str, None] = {}
        while self._waiting:
            code, here = self._waiting.pop()
            for match in re.finditer(_DIRECTIVE, code) if "#" in code else ():
                if match["macro"]:
                    computed_in[here] = None
                elif match["quoted"]:
                    self._follow(match["quoted"], [here, *self._quoted])
                else:
                    self._follow(match["angled"], self._angled)
            # Any header that is named anywhere may be the one that a macro means.
            for folder in computed_in if not self._waiting else ():
                for name in re.findall(
                    _HEADER_NAME, "\n".join([*guesses, bare(text), *self.bare_texts.values()])
                ):
                    self._follow(name, [folder, *self._quoted])
            for name in re.findall(_INCLUDED_BINARY, code) if ".incbin" in code else ():
                self._follow(name, [os.getcwd(), here, *self._quoted])
        self.computed = bool(computed_in)  # Whether some `#include` names a macro.

    def _follow(self, name: str, folders: Sequence[str]) -> None:
        paths = [path for folder in folders if os.path.isfile(path := os.path.join(folder, name))]
        if not paths:
            self.wanted[name] = None
        for path in paths:
            if (real := os.path.realpath(path)) not in self.texts and (data := _read(path)) is not None:
                _require_few(len(self.texts))
                self.texts[real] = digest(data) if "\0" in (text := decode(data)) else text
                self.bare_texts[real] = bare(self.texts[real])
                self.names[real] = os.path.basename(name) if os.path.isabs(name) else name
                self._waiting.append((self.bare_texts[real], os.path.dirname(path)))
            # Only the first is found, unless it goes on to the next.
            if "include_next" not in self.texts.get(real, ""):
                return
        self.wanted[name] = None


class SystemHeaders:
    """The headers that `wanted` reaches in the compiler's `search` folders, as one digest."""

    def __init__(self, wanted: Iterable[str], search: Sequence[str]) -> None:
        self.computed = self.tells_lines = self.tells_paths = False
        state = hashlib.sha256()
        waiting = [(name, "") for name in wanted]
        asked, read = set(waiting), set()
        while waiting:
            name, beside = waiting.pop()
            for folder in [beside] if beside and os.path.isfile(os.path.join(beside, name)) else search:
                path = os.path.normpath(os.path.join(folder, name))
                if path in read or (data := _read(path)) is None:
                    continue
                read.add(path)
                _require_few(len(read))
                state.update(b"%d %d %s " % (len(data), len(name), os.fsencode(name)))
                state.update(data)
                self.tells_lines = self.tells_lines or b"__LINE__" in data
                self.tells_paths = self.tells_paths or b"__FILE__" in data
                if b"include" in data:
                    self.computed = self.computed or re.search(_SYSTEM_COMPUTED, data) is not None
                    for mark, found in re.findall(_SYSTEM_DIRECTIVE, data):
                        request = (os.fsdecode(found), os.path.dirname(path) if mark == b'"' else "")
                        if request not in asked:
                            asked.add(request)
                            waiting.append(request)
        self.digest = state.hexdigest()


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (OSError, ValueError):
        return None


def _require_few(count: int) -> None:
    if count > MOST_HEADERS:
        raise Error(f"The source reaches over {MOST_HEADERS:,} headers. Include only those that it needs.")
