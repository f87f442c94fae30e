"""The warm launch on device buffers: code written for one kernel's arguments."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

from tunewell.backends.gpu.arguments import QUEUE
from tunewell.backends.gpu.protocol import LOCAL, POINTER, Geometry
from tunewell.backends.opencl.devices import cl, is_array
from tunewell.backends.opencl.queues import CommandQueue, Kernel, local_memory, work_sizes
from tunewell.core.state import in_forked_child

_forked: list[bool] = []

# Whatever goes wrong before the launch is made, the slow way finds it again and words it.
_LAUNCH = """
def launch({names}):
    try:
        if not forked:
            acquire()
            try:
                {setting}
                enqueue(own_queue, kernel, total, local)
            finally:
                release()
            {waiting}
    except refusals:
        pass
    return slow({names})
"""


@in_forked_child
def _note_fork() -> None:
    _forked.append(True)


def key_part(value: Any) -> str | None:
    """What the warm key holds of such a value. A launch keeps the queues and the context that these name."""
    if isinstance(value, cl.CommandQueue):
        return "{0}.int_ptr"
    if isinstance(value, cl.MemoryObjectHolder):
        # These never change and are slow to ask for, so they are kept on the buffer.
        facts = "({0}.context.int_ptr, {0}.size, {0}.flags)"
        kept = "getattr({0}, '_tunewell', None) or vars({0}).setdefault('_tunewell', " + facts + ")"
        return kept if hasattr(value, "__dict__") else facts
    return "{0}.dtype, id({0}.queue), {0}.shape, {0}.strides, {0}.offset" if is_array(value) else None


def direct_launch(
    function: Kernel,
    geometry: Geometry,
    args: Sequence[Any],
    slow: Callable[..., None],
    queue: Any,
    waits: bool,
) -> Callable[..., None]:
    total, local = work_sizes(geometry)
    scope: dict[str, Any] = {
        "forked": _forked,
        "acquire": function.lock.acquire,
        "release": function.lock.release,
        "kept": [each.queue for each in args if is_array(each)],
        "kernel": function.kernel,
        "set_memories": function.kernel._set_arg_multi,
        "set_numbers": function.kernel._set_arg_buf_multi,
        "enqueue": cl.enqueue_nd_range_kernel,
        "refusals": (struct.error, OverflowError, TypeError, cl.Error),
        "own_queue": queue,
        "finish": CommandQueue(queue, None, True).finish,
        "total": total,
        "local": local,
        "slow": slow,
    }
    memories, numbers, given = [], [], iter(enumerate(args))
    for position, code in enumerate(function.slots):
        if code == LOCAL:
            scope["shared"] = local_memory(geometry)
            memories.append(f"{position}, shared,")
            continue
        at, value = next(given)
        if code == POINTER:
            memories.append(f"{position}, x{at}{'.base_data' * is_array(value)},")
        else:
            scope[f"pack{at}"] = struct.Struct("=" + code).pack
            numbers.append(f"{position}, pack{at}(x{at}),")
    setting = [f"set_numbers(({' '.join(numbers)}))"] * bool(numbers) + [
        f"set_memories(({' '.join(memories)}))"
    ]
    text = _LAUNCH.format(
        names=", ".join(QUEUE if isinstance(x, cl.CommandQueue) else f"x{at}" for at, x in enumerate(args)),
        setting="; ".join(setting),
        waiting="return finish()" if waits else "return None",
    )
    exec(text, scope)  # No user's text is in it.
    return scope["launch"]  # type: ignore[no-any-return]
