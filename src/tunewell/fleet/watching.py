"""A candidate that runs in the tuner may end it, so each is noted before it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tunewell.backends.protocol import Variant
from tunewell.core.records import Config, canonical, plain
from tunewell.measure.executors import Failed
from tunewell.solvers.configs import Configs


class WatchedConfigs(Configs):
    """`note` is told each config that is about to run. Those that were `fatal` are not run again."""

    def __init__(
        self, fatal: Mapping[str, tuple[str, str]], note: Callable[[str], None], configs: Configs
    ) -> None:
        super().__init__(configs.declaration, configs.call, configs.calls)
        self._fatal, self._note = fatal, note

    def variant(self, config: Config, shelf: Any) -> Any:
        if (text := canonical(plain(config))) in self._fatal:
            return Failed(*self._fatal[text])  # As a config that does not build, it is recorded unrun.
        return _WatchedVariant(super().variant(config, shelf), text, self._note)


class _WatchedVariant:
    def __init__(self, variant: Variant, config: str, note: Callable[[str], None]) -> None:
        self._variant, self._config, self._note = variant, config, note

    @property
    def identity(self) -> Any:
        """Asked for with every sample, and `__getattr__` is slow."""
        return self._variant.identity

    def launcher(self) -> Callable[..., Any]:
        self._note(self._config)
        return self._variant.launcher()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._variant, name)
