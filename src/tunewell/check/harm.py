"""Which configs the searches of one problem have found to be wrong, to crash or to hang."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tunewell.core.records import HARMFUL, Measurement, canonical, sizes_in


class Harm:
    """`measurements` are of one build, the oldest first."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        self._passed: dict[str, dict[str, bool]] = {}  # Whether a config's last run on each size passed.
        if not any(each.status in HARMFUL for each in measurements):
            return
        fruitful = {each.run for each in measurements if each.status == "ok"}
        in_doubt = set()
        for each in measurements:
            config, sizes = canonical(each.config), sizes_in(each.arguments)
            if each.status == "ok":
                # Where nothing passed, the check may have been at fault, and any later pass clears that.
                kept = {
                    size: passed
                    for size, passed in self._passed.get(config, {}).items()
                    if (config, size) not in in_doubt
                }
                self._passed[config] = kept | {sizes: True}
                in_doubt.discard((config, sizes))
            elif each.status in HARMFUL and (each.run in fruitful or each.status != "timeout"):
                self._passed.setdefault(config, {})[sizes] = False
                (in_doubt.discard if each.run in fruitful else in_doubt.add)((config, sizes))

    def rules_out(self, config: str, sizes: Callable[[], str]) -> bool:
        """Whether the config with this canonical text must not run.

        One that failed a search on one size of a bucket runs only on sizes where a later search passed it.
        """
        passed = self._passed.get(config)
        return passed is not None and not passed.get(sizes(), all(passed.values()))
