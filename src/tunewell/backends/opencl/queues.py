"""An OpenCL command queue, the kernels that it launches, and their warm launch on device buffers."""

from __future__ import annotations

import ctypes
import functools
import gc
import struct
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tunewell.backends.gpu.protocol import LOCAL, POINTER, QUEUE, Code, DeviceError, Geometry, Memory
from tunewell.backends.opencl.devices import cl, is_array, translated
from tunewell.core.arrays import Array
from tunewell.core.state import in_forked_child

_forked: list[bool] = []
in_forked_child(lambda: _forked.append(True))

# If anything goes wrong before the launch is made, `slow` meets the same fault and reports it.
_LAUNCH = """
def launch({names}):
    try:
        if not forked:
            {before}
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


class LoadedKernel:
    def __init__(self, context: Any, device: Any, code: Code, slots: Sequence[str]) -> None:
        # PyOpenCL's `Program` would add options of its own, and warn of whatever is in the log.
        program = cl._cl._Program(context, [device], [code.image])
        program._build(b"", [device])
        self.kernel, self.slots = cl.Kernel(program, code.entry), slots
        self.lock = threading.RLock()
        info = cl.kernel_work_group_info
        self.most_threads: int = self.kernel.get_work_group_info(info.WORK_GROUP_SIZE, device)
        self.static_shared: int = self.kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device)

    def symbol(self, name: str) -> tuple[Memory, int]:
        raise DeviceError("OpenCL has no symbols that the host can fill. Use a `__constant` argument.")


def work_sizes(geometry: Geometry) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Global and local, in as few dimensions as `get_work_dim` would expect."""
    grid, block, _ = geometry
    total = [blocks * threads for blocks, threads in zip(grid, block, strict=True)]
    rank = 3 if total[2] > 1 else 2 if total[1] > 1 else 1
    return tuple(total[:rank]), block[:rank]


def local_memory(geometry: Geometry) -> Any:
    if not geometry.shared:
        raise DeviceError("The kernel has a `__local` argument. Give its size in bytes with `shared=`.")
    return cl.LocalMemory(geometry.shared)


class CommandQueue:
    def __init__(self, queue: Any, device: Any, is_private: bool) -> None:
        self.queue, self._device, self.is_private = queue, device, is_private
        self.context, self.handle = queue.context, queue.int_ptr

    def load(self, code: Code, slots: Sequence[str]) -> LoadedKernel:
        with translated():
            return LoadedKernel(self.context, self._device, code, slots)

    def allocate(self, size: int) -> Memory:
        with translated():
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)

    def free(self, memory: Memory) -> None:
        memory.release()

    def locate(self, array: Array) -> tuple[Memory, int]:
        given = array.given
        return (given.base_data, given.offset) if is_array(given) else (given, 0)

    def pointer(self, memory: Memory, offset: int, size: int) -> Any:
        if not offset or memory is None:
            return memory
        memory, offset = root_of(memory, offset)
        if offset % (alignment := self._device.mem_base_addr_align // 8):
            raise DeviceError(
                f"An array overlaps an output {offset % alignment} bytes off the device's alignment of "
                f"{alignment}, which OpenCL cannot pass. Pass a copy, or the whole array and an offset."
            )
        with translated():
            whole = cl.Buffer.from_int_ptr(memory.int_ptr)  # A pool's buffers cannot be divided.
            return whole.get_sub_region(offset, size or 1) if offset < whole.size else None

    def upload(self, memory: Memory, offset: int, address: int, size: int) -> None:
        with translated():
            cl.enqueue_copy(self.queue, memory, _host(address, size), dst_offset=offset, is_blocking=True)

    def download(self, memory: Memory, offset: int, address: int, size: int) -> None:
        with translated(has_run=True):
            cl.enqueue_copy(self.queue, _host(address, size), memory, src_offset=offset, is_blocking=True)

    def copy(self, to: Memory, to_offset: int, source: Memory, source_offset: int, size: int) -> None:
        with translated():
            cl.enqueue_copy(
                self.queue, to, source, byte_count=size, src_offset=source_offset, dst_offset=to_offset
            )

    def clear(self, memory: Memory, size: int) -> None:
        with translated():
            cl.enqueue_fill_buffer(self.queue, memory, bytes(1 if size % 16 else 16), 0, size)

    def launch(self, function: Any, geometry: Geometry, values: Sequence[Any]) -> Any:
        waiting = iter(values)
        with function.lock, translated():
            for position, code in enumerate(function.slots):
                value = local_memory(geometry) if code == LOCAL else next(waiting)
                function.kernel.set_arg(
                    position, value if code in (LOCAL, POINTER) else struct.pack(code, value)
                )
            return cl.enqueue_nd_range_kernel(self.queue, function.kernel, *work_sizes(geometry))

    def timed(self, function: Any, geometry: Geometry, values: Sequence[Any]) -> Callable[[], float]:
        event = self.launch(function, geometry, values)

        def elapsed() -> float:
            with translated(has_run=True):
                event.wait()
                return float(event.profile.end - event.profile.start)

        return elapsed

    def finish(self) -> None:
        with translated(has_run=True):
            self.queue.finish()

    finish_earlier_work = finish  # A driver does not list the other queues.


_found: tuple[int, list[Any]] = 0, []


def finish_every_queue(context: Any) -> None:
    """A bare buffer does not say which queue has work for it, and OpenCL does not list the queues.

    The collector knows them all. Each refers to its class, so that count says when to ask again.
    """
    global _found
    if _found[0] != sys.getrefcount(cl.CommandQueue):
        _found = 0, []  # This frees those that the program has dropped.
        queues = [each for each in gc.get_objects() if issubclass(type(each), cl.CommandQueue)]
        # PyOpenCL warns of any use of a queue after its `with` block, so each gets a twin.
        with warnings.catch_warnings(action="ignore"):
            twins = [(each, cl.CommandQueue.from_int_ptr(each.int_ptr)) for each in queues]
        _found = sys.getrefcount(cl.CommandQueue), twins
    with translated(has_run=True):
        for _, queue in _found[1]:
            if queue.context == context:
                queue.finish()


def _host(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def root_of(memory: Memory, offset: int) -> tuple[Memory, int]:
    """The same place in the buffer that `memory` is a part of, if it is a part of one."""
    parent = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    return (memory, offset) if parent is None else (parent, offset + memory.get_info(cl.mem_info.OFFSET))


def key_part(value: Any, whole: bool) -> str | None:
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
    function: LoadedKernel,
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
        "finish_earlier_work": functools.partial(finish_every_queue, queue.context),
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
        before="finish_earlier_work()" if waits else "",
        waiting="return finish()" if waits else "return None",
    )
    exec(text, scope)  # No user's text is in it.
    return scope["launch"]  # type: ignore[no-any-return]
