"""The warm path in pure Python, for Python kernels, for an `Op`, and where no launcher can be built."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tunewell.backends.protocol import OnMiss, Variant, Watch
from tunewell.backends.warm_keys import MOST_ENTRIES, UNREADABLE, ReaderFor, WarmKeys
from tunewell.core.call import Call
from tunewell.core.pytorch import untraced


class PythonGate:
    """The arguments are those of `WarmKeys`, and what to call with a key that it does not know."""

    def __init__(
        self,
        names: Sequence[str],
        watch: Watch,
        miss: OnMiss,
        reader_for: ReaderFor | None = None,
        launcher: Callable[[Variant], Callable[..., Any]] = lambda variant: variant.launcher(),
    ) -> None:
        keys, self._launcher = WarmKeys(names, watch, reader_for), launcher
        self._table: dict[Hashable, Callable[..., Any]] = {}
        find = self._table.get

        @untraced
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                run = find(key := keys.read(args, kwargs))
            except UNREADABLE:
                key = run = None
            if run is None:
                return miss(key, args, kwargs)
            return run(*args, **kwargs) if kwargs else run(*args)

        self.call, self.widen = call, keys.widen

    def remember(self, key: Any, variant: Variant, call: Call) -> None:
        self.remember_function(key, self._launcher(variant))

    def remember_function(self, key: Any, function: Callable[..., Any]) -> None:
        if len(self._table) >= MOST_ENTRIES:
            self._table.clear()
        self._table[key] = function
