"""Triton's `cache`, by Triton's key. It shows each choice, and one that the user puts in it is followed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from tunewell.backends.triton.configs import unwrapped
from tunewell.core.arrays import is_tensor


def stock_key(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    named = dict(zip(tuner.arg_names, args, strict=False))
    named |= {name: value for name, value in kwargs.items() if name in tuner.arg_names}
    values = [unwrapped(named[name]) for name in tuner.keys if name in named]
    # A tensor in the key must not be kept alive by it.
    values = [tuple(each.shape) if is_tensor(each) else each for each in values]
    values = [tuple(each) if isinstance(each, list) else each for each in values]
    return *values, *(str(each.dtype) for each in named.values() if hasattr(each, "dtype"))


class Pins:
    """Tells the user's entries in a tuner's `cache` from those that only show our choices."""

    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._shown: dict[Hashable, list[Any]] = {}  # Calls that Triton keys alike may get other configs.

    def show(self, key: Hashable, config: Any) -> None:
        shown, cache = self._shown.setdefault(key, []), self._tuner.cache
        if not any(each is config for each in shown):
            shown.append(config)
        (dict if isinstance(cache, Cache) else type(cache)).__setitem__(cache, key, config)

    def pinned(self, key: Hashable) -> Any:
        config = self._tuner.cache.get(key)
        return None if any(each is config for each in self._shown.get(key, ())) else config

    def all(self) -> dict[Hashable, Any]:
        return {key: config for key in list(self._tuner.cache) if (config := self.pinned(key)) is not None}

    def disown(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._shown.pop(key, None)


class Cache(dict[Hashable, Any]):
    """The `cache` of our own decorator. It tells of each change, so a warm launch need not look."""

    def __init__(
        self, entries: Mapping[Hashable, Any], changed: Callable[[Iterable[Hashable]], None]
    ) -> None:
        super().__init__(entries)
        self._changed = changed

    def __setitem__(self, key: Hashable, config: Any) -> None:
        self.update({key: config})

    def __delitem__(self, key: Hashable) -> None:
        super().__delitem__(key)
        self._changed(())

    def update(self, *entries: Any) -> None:  # type: ignore[override]
        super().update(given := dict(*entries))
        self._changed(given)

    def clear(self) -> None:
        super().clear()
        self._changed(())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
