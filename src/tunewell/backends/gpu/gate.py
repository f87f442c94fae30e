"""The warm path of a GPU kernel: from the arguments' key to the driver's own quick launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from numbers import Number
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from tunewell.backends.gpu.arguments import QUEUE
from tunewell.backends.gpu.arrays import DeviceArray
from tunewell.backends.protocol import OnMiss, Watch
from tunewell.backends.python_gate import PythonGate
from tunewell.core.call import Call

if TYPE_CHECKING:
    from tunewell.backends.gpu.program import GpuProgram
    from tunewell.backends.gpu.variant import GpuVariant


class _Missed:
    """A key, with how its arguments were passed."""

    def __init__(self, key: Hashable, by_position: int, kwargs: dict[str, Any]) -> None:
        self.key, self.by_position, self.kwargs = key, by_position, kwargs

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Missed) and self.key == other.key


class GpuGate:
    """The geometry belongs to the key, which widens as `grid` and `block` are seen to read more."""

    def __init__(self, program: GpuProgram, watch: Watch, miss: OnMiss) -> None:
        self._program, self._watched = program, set(watch.exact)

        def missed(key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return miss(key and _Missed(key, len(args), dict(kwargs)), args, kwargs)

        self._missed = missed
        self._inner = PythonGate(program.names, watch, missed, program.driver().reader)
        self.call = self._inner.call

    def remember(self, key: Any, variant: GpuVariant, call: Call) -> None:
        key, by_position, kwargs = key.key, key.by_position, key.kwargs
        prepared, binder = variant.prepared(call), self._program.binder
        if not prepared.watched <= self._watched:
            self._watched |= prepared.watched
            self._inner.widen(prepared.watched)
            return
        names = [*call.named, *([QUEUE] if QUEUE in kwargs and QUEUE not in call.named else [])]

        def slow(*values: Any) -> None:
            variant.launch(**dict(zip(names, values, strict=True)))

        def if_still_current(*args: Any, **kwargs: Any) -> Any:
            """Host arrays say nothing of the device, so their key does not."""
            if self._program.driver() is variant.driver:
                return variant.launch(*args, **kwargs)
            return self._missed(key, args, kwargs)

        launch, on_device = None, [isinstance(each, DeviceArray) for each in call.arrays.values()]
        # The key would not hold the value of a number that comes as an array.
        is_plain = all(
            isinstance(call.named[name], Number) for name in call.named.keys() - call.arrays.keys()
        )
        if on_device and all(on_device) and is_plain and not binder.symbols:
            values = [(kwargs | call.named)[name] for name in names]
            launch = variant.driver.direct(prepared.function, prepared.geometry, values, slow)
        if launch and (given := binder.by_position[:by_position]) != names[:by_position]:
            launch = _reordered(launch, given, names)
        elif launch and kwargs.keys() & call.named.keys():
            launch = _by_position(launch, names[by_position:])
        self._inner.remember_function(key, launch or if_still_current)


def _reordered(
    launch: Callable[..., None], given: Sequence[str], names: Sequence[str]
) -> Callable[..., None]:
    """Where an argument that `symbols` fills is not the kernel's last."""
    pick = itemgetter(*names)
    return lambda *args, **kwargs: launch(*pick(dict(zip(given, args, strict=True), **kwargs)))


def _by_position(launch: Callable[..., None], keywords: Sequence[str]) -> Callable[..., None]:
    pick = itemgetter(*keywords)
    if len(keywords) == 1:
        return lambda *args, **kwargs: launch(*args, pick(kwargs))
    return lambda *args, **kwargs: launch(*args, *pick(kwargs))
