"""Keeps the warm path: answers each call that a gate does not know, and remembers the answer for the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from tunewell.backends.protocol import MOST_ENTRIES, ORDINARY_ALIGNMENT, Gate, Variant, Watch
from tunewell.backends.warm_keys import UNREADABLE, PythonGate, ReaderFor, WarmKeys
from tunewell.catalog.layers import Catalog
from tunewell.check.evidence import array_in
from tunewell.check.kind_numbers import Kinds, Outline
from tunewell.core.arrays import HOST, base_tensor, is_tensor
from tunewell.core.pytorch import has_memory, unobserved, untraced
from tunewell.core.state import lazy
from tunewell.runtime.problem import bind
from tunewell.solvers.checker import Answer
from tunewell.solvers.configs import Configs
from tunewell.solvers.declaration import Declaration
from tunewell.toolchain.binaries import Shelf

_Launch = TypeVar("_Launch")
_Found = tuple[Configs, Answer, Shelf]
_MOST_USES = 64  # A mix that comes so often is worth the full lookup that teaches it to the gate.


class WarmPath:
    """`answer` finds the variant for a call. `changed` is told when `call` is a new function.

    `watch` is what the answers depend on, to begin with. `successor` gives the function that takes a call
    instead, where this path's declaration no longer holds.
    """

    def __init__(
        self,
        declaration: Declaration,
        answer: Callable[[Configs, Catalog], Answer],
        watch: Callable[[], Watch],
        changed: Callable[[WarmPath], None] = lambda path: None,
        successor: Callable[[], Callable[..., Any] | None] = lambda: None,
    ) -> None:
        self._declaration, self._answer = declaration, answer
        self._first_watch, self._changed = watch, changed
        self._successor = successor
        self._watch: Watch | None = None
        self._launchers: dict[Variant, Callable[..., Any]] = {}
        self.call: Callable[..., Any] = untraced(lambda *args, **kwargs: self._miss(None, None, args, kwargs))

    def _miss(self, memory: _Memory | None, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (
            memory
            and memory.has_missed
            and (launch := memory.doubts.answer(key, args, kwargs) or memory.mixes.answer(key, args, kwargs))
        ):
            return launch(*args, **kwargs)
        if call := self._successor():
            return call(*args, **kwargs)
        found = configs, answer, _ = self._resolved(args, kwargs)
        if answer.is_lasting and (watch := self._widened(configs, answer)) != (memory and memory.watch):
            # This is the first call, or the answer depends on something that the gate does not tell apart.
            return self._open(watch, found)(*args, **kwargs)
        return self._run(memory, key, found, args, kwargs)

    def _run(
        self, memory: _Memory | None, key: Any, found: _Found, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Remembers the answer under the gate's key, and runs it."""
        configs, answer, shelf = found
        if answer.is_lasting and memory and key is not None:
            if answer.is_doubtful:
                memory.doubts.note(key, self._quick_launcher(answer.variant, shelf), answer)
            else:
                memory.gate.remember(key, answer.variant, configs.call)
                # Only a GPU kernel's own gate knows what to read of a device's arrays.
                is_on_host = all(each.place == HOST for each in configs.call.arrays.values())
                if answer.basis and memory.has_missed and is_on_host:
                    memory.mixes.note(self._quick_launcher(answer.variant, shelf), answer.basis, args, kwargs)
            memory.has_missed = True
        return answer.variant.launcher()(*args, **kwargs)

    def _resolved(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Found:
        with unobserved():
            catalog = self._declaration.catalog()
            configs = bind(self._declaration, args, kwargs, catalog)
            return configs, self._answer(configs, catalog), catalog.shelf()

    def _widened(self, configs: Configs, answer: Answer) -> Watch:
        watch = self._watch or self._first_watch()
        alignment = watch.sensitivity.alignment
        if not answer.suits_any_alignment:
            alignment = self._declaration.sensitivity.alignment
        elif self._watch is None:
            alignment = min(alignment, ORDINARY_ALIGNMENT)
        exact = watch.exact | configs.read_exactly(watch.constrained)
        self._watch = watch._replace(exact=exact, sensitivity=watch.sensitivity._replace(alignment=alignment))
        return self._watch

    def _open(self, watch: Watch, found: _Found) -> Callable[..., Any]:
        """A new gate. Only a gate can make its keys, so the call that was `found` goes through it first."""
        unused, (configs, _, shelf) = [found], found

        def miss(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not unused:
                return self._miss(memory, key, args, kwargs)
            first = unused.pop()  # Other threads get the gate only now, so none can take this answer.
            self.call = gate.call
            self._changed(self)
            return self._run(memory, key, first, args, kwargs)

        gate: Gate
        if self._declaration.has_rivals:
            # It picks the solver, whose own gate then checks the arguments as it would for a kernel.
            gate = PythonGate(
                configs.program.names, watch, miss, launcher=lambda each: self._quick_launcher(each, shelf)
            )
        else:
            gate = configs.program.gate(watch, miss, shelf)
        memory = _Memory(gate, watch, self._declaration.kinds, configs.program.names)
        return gate.call

    def _quick_launcher(self, variant: Variant, shelf: Shelf) -> Callable[..., Any]:
        if variant not in self._launchers:
            self._launchers[variant] = variant.quick_launcher(shelf, self._refused)
        return self._launchers[variant]

    def _refused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._resolved(args, kwargs)[1].variant.launcher()(*args, **kwargs)


class _Memory:
    """A gate, and the two tables for the answers that it cannot hold."""

    def __init__(self, gate: Gate, watch: Watch, kinds: Kinds, names: Sequence[str]) -> None:
        self.gate, self.watch, self._kinds, self._names = gate, watch, kinds, names
        self.doubts: Doubts[Callable[..., Any]] = Doubts(names)
        self.has_missed = False  # A program with one kind of call need not pay for `mixes`.

    @lazy
    def mixes(self) -> Mixes[Callable[..., Any]]:
        return Mixes(self._kinds, self._names, self.watch)


class _Doubt(Generic[_Launch]):
    def __init__(self, launch: _Launch, answer: Answer, calls: int) -> None:
        self.launch, self.conditions, self.expires = launch, answer.conditions, answer.expires
        self.calls, self.due = calls, 2 * calls  # One that expires is looked at again ever more seldom.


class Doubts(Generic[_Launch]):
    """Answers that a later call's data could overturn, by a gate's key."""

    def __init__(self, names: Sequence[str]) -> None:
        # `names` are the arguments that can be passed by position.
        self._positions = {name: at for at, name in enumerate(names)}
        self._entries: dict[Hashable, _Doubt[_Launch]] = {}

    def note(self, key: Hashable, launch: _Launch, answer: Answer) -> None:
        earlier = self._entries.get(key)
        if len(self._entries) >= MOST_ENTRIES:
            self._entries.clear()
        self._entries[key] = _Doubt(launch, answer, earlier.calls if earlier else 1)

    def answer(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Launch | None:
        """The one that was noted, if it still holds."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry.calls += 1
        if entry.expires and entry.calls >= entry.due:
            return None
        for condition in entry.conditions:
            name = array_in(condition)
            position = self._positions.get(name, len(args))
            value = args[position] if position < len(args) else kwargs.get(name)
            if value is not None and not _holds(condition, base_tensor(value)):
                return None
        return entry.launch


def _holds(condition: str, array: Any) -> bool:
    from tunewell.check.conditions import holds

    if not is_tensor(array):
        return holds(condition, array)
    with unobserved():
        return has_memory(array) and holds(condition, array)


class Mixes(Generic[_Launch]):
    """Answers a call whose sizes are each of a checked kind, in a mix that the gate has not met.

    A gate's key holds the kinds of all sizes at once, and three sizes already have many thousands of mixes.
    Evidence counts each size by itself, so this does too.
    The arguments are those of the gate's `WarmKeys`. `grid` is a Triton launch's, if that is a tuple.
    """

    def __init__(
        self, kinds: Kinds, names: Sequence[str], watch: Watch, reader_for: ReaderFor | None = None
    ) -> None:
        self._keys = WarmKeys(names, watch._replace(kinds=watch.kinds and kinds.outlines_of), reader_for)
        self._grids = kinds.outlines_of("(grid)")
        self._covered: dict[Hashable, set[Hashable]] = {}  # The kinds that each basis has answered for.
        self._answers: dict[Hashable, tuple[_Launch, set[Hashable]]] = {}
        self._uses: dict[Hashable, int] = {}
        self._met: set[int] = set()  # The hashes of outlines.

    def note(
        self, answer: _Launch, basis: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any = ()
    ) -> None:
        """Calls with one `basis` were given one config on the same evidence."""
        try:
            outline = self._outline(args, kwargs, grid)
            mark = hash(outline)
        except UNREADABLE:
            return
        if len(self._met) >= MOST_ENTRIES:
            self._met.clear()
            self._answers.clear()
        covered = self._covered.setdefault(basis, set())
        covered.update(_kinds_in(outline))
        # Where each call has a size of its own, no outline comes twice, and keeping them all would only
        # give the garbage collector work.
        if mark in self._met:
            self._answers[outline] = answer, covered
        self._met.add(mark)

    def answer(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any = ()
    ) -> _Launch | None:
        """`key` is the gate's."""
        if key is None or not self._answers or (uses := self._uses.get(key, 0)) >= _MOST_USES:
            return None
        try:
            found = self._answers.get(outline := self._outline(args, kwargs, grid))
        except UNREADABLE:
            return None
        if found is None or not found[1].issuperset(_kinds_in(outline)):
            return None
        if len(self._uses) >= MOST_ENTRIES:
            self._uses.clear()
        self._uses[key] = uses + 1
        return found[0]

    def _outline(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> tuple[Any, ...]:
        return *self._keys.read(args, kwargs), type(grid) is tuple and self._grids[grid]  # type: ignore[misc]


def _kinds_in(parts: tuple[Any, ...]) -> Iterator[Hashable]:
    for part in parts:
        if type(part) is Outline:
            yield from part.kinds
        elif type(part) is tuple:
            yield from _kinds_in(part)
