"""Names a Triton binary by all that goes into it, and carries it between machines.

Triton's own cache cannot be shipped: it holds absolute paths, and a moved line changes its keys.
"""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import CompiledKernel, compiler, make_backend
from triton.runtime import cache

from tunewell.core.errors import FormatError
from tunewell.core.files import scratch_root
from tunewell.core.records import digest
from tunewell.core.state import lazy, once
from tunewell.toolchain.python_code import portable_digest
from tunewell.toolchain.triton_code import binary_digest

LIBRARIES = "extern_libs"  # The option that holds paths, which differ between machines.
_LONGEST_METADATA = 1 << 20


class Request:
    """One compile, as a `JITFunction` asks for it. `code` is the function's `binary_digest`."""

    def __init__(self, source: Any, target: Any, options: Mapping[str, Any], code: str) -> None:
        self.source, self.target, self.options, self._code = source, target, options, code

    @lazy
    def settings(self) -> str:
        return settings_digest(self.target, self.options)

    @lazy
    def signature(self) -> str:
        """A digest of what Triton's front end reads: the code, the arguments' types and the constants."""
        source = self.source
        constants = sorted(source.constants.items(), key=lambda pair: pair[0])
        values = binary_digest([value for _, value in constants], portable_digest)
        shape = repr([source.name, source.signature, [path for path, _ in constants]])
        return digest(self._code, shape, values, self.settings)

    @lazy
    def variant(self) -> str:
        """The name that a bundle knows the binary by."""
        return digest(self.signature, repr(sorted(each for each in self.source.attrs.items() if each[1])))

    @property
    def is_customised(self) -> bool:
        """Whether the user steers this compile in a way that no name covers, or wants it to happen."""
        steps = knobs.compilation
        return bool(
            steps.always_compile
            or steps.override
            or steps.dump_ir
            or self.options.get("ir_override")
            or self.options.get("instrumentation_mode")
            or getattr(knobs.runtime, "add_stages_inspection_hook", None)  # Triton 3.4 has none.
        )

    def __str__(self) -> str:
        """What the binary is specialised on. A constant that is no number is left out, as it is in a miss."""
        source, parts = self.source, []
        for index, (name, kind) in enumerate(source.signature.items()):
            value = source.constants.get((index,))
            if isinstance(value, int | float):
                parts.append(f"{name}={value}")
            elif kind != "constexpr":
                is_divisible = "tt.divisibility" in str(source.attrs.get((index,)))
                parts.append(f"{name}: {kind}{':16' if is_divisible else ''}")
        return ", ".join([*parts, *(f"{name}={self.options[name]}" for name in ("num_warps", "num_stages"))])


def settings_digest(target: Any, options: Mapping[str, Any]) -> str:
    """Covers Triton's build, its assembler, the target, the options and the environment, but no path."""
    libraries = {name: _file_digest(path) for name, path in dict(options.get(LIBRARIES) or ()).items()}
    settings = [{**options, LIBRARIES: libraries}, get_cache_invalidating_env_vars()]
    return digest(_toolchain(target), json.dumps(settings, sort_keys=True, default=str))


@once
def _toolchain(target: Any) -> str:
    triton_key = getattr(cache, "triton_key", None) or compiler.triton_key  # It moved after Triton 3.4.
    return digest(triton_key(), make_backend(target).hash(), repr(target))


@once
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def image_of(kernel: Any) -> bytes:
    """A compiled kernel as one line of JSON, which is Triton's metadata, and then the GPU's code."""
    metadata = {name: value for name, value in kernel.metadata._asdict().items() if name != LIBRARIES}
    return json.dumps(metadata, sort_keys=True, default=vars).encode() + b"\n" + bytes(kernel.kernel)


def kernel_from(image: bytes, request: Request) -> Any:
    """The inverse of `image_of`. Raises `FormatError`, or `OSError` if there is no temporary folder."""
    line, _, code = image.partition(b"\n")
    if len(line) > _LONGEST_METADATA or not code:
        raise FormatError(f"it has no code, or over {_LONGEST_METADATA >> 20} MiB of metadata")
    # Triton reads a kernel only from files. Their names are ours, so the image has no say in any path.
    with tempfile.TemporaryDirectory(prefix="tunewell-", dir=scratch_root()) as folder:
        try:
            metadata = json.loads(line) | {LIBRARIES: request.options.get(LIBRARIES)}
            if metadata["target"] != vars(request.target):
                raise ValueError("it is for another target")
            files = {"json": json.dumps(metadata).encode(), make_backend(request.target).binary_ext: code}
            paths = {f"kernel.{suffix}": f"{folder}/kernel.{suffix}" for suffix in files}
            for path, data in zip(paths.values(), files.values(), strict=True):
                Path(path).write_bytes(data)
            return CompiledKernel(request.source, paths, metadata["hash"])
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise FormatError(f"its metadata is not Triton's ({error!r})") from None
