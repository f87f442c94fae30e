"""What a trained model holds, and its safetensors file: weights, and metadata that describes them.

The metadata has `format`, `version`, a `checksum` of `model` and the tensors' bytes, and `model`. That is
JSON with the `kernel`, the `features` and dropped `constants` of the `problem` and the `candidate`, the
numbers seen for each of the `parameters`, and the `devices` with their scores and ranges.

The tensors `problem.N.weight` and `.bias`, and the same for `candidate`, are layer N of each tower, with the
ensemble's members along the first axis. `padding` has a weight for each size and tile, and `memory.*` holds
a small model's remembered problems and configs.
"""

from __future__ import annotations

import json
import math
import os
import typing
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from tunewell.core.errors import FormatError, NewerFormat
from tunewell.core.records import digest
from tunewell.selector import LARGEST_SELECTOR
from tunewell.selector.features import Feature, Floats
from tunewell.selector.fields import Value
from tunewell.store.codec import Invalid
from tunewell.store.json_text import loads

KIND = "tunewell-selector"
VERSION = 1
# The device is one more category of the problem. No field of a real problem is spelt in capitals and `<`.
DEVICE_FIELD = "<DEVICE>"

_TOWERS = ("problem", "candidate")
_hints = cache(typing.get_type_hints)


class Side(NamedTuple):
    """The fields of problems, or of candidates."""

    features: list[Feature]  # in the order of the tower's inputs
    constants: dict[str, Value]  # dropped, since every record had this value
    required: list[str]  # the features that no record lacked
    tiling: list[str]  # the fields that may be sizes, or the tiles that cover them


class Score(NamedTuple):
    """Best time / picked time over held-out problems."""

    mean: float  # geometric
    fifth_percentile: float


class DeviceRecord(NamedTuple):
    """What the model saw of one device, and how it did there. It has no scores if too little was seen."""

    problems: int
    held_out: int
    scores: dict[str, Score]  # of "model", "nearest" and "single_best"
    noise: float  # a model that trails `nearest` by no more than this is level with it
    seen: dict[str, list[Value]]  # each problem field's categories, and its least and greatest number

    @property
    def beats_nearest(self) -> bool:
        return bool(self.scores) and self.scores["model"].mean >= self.scores["nearest"].mean - self.noise


class Description(NamedTuple):
    kernel: str  # "" if the data named none
    problem: Side
    candidate: Side
    parameters: dict[str, list[float]]  # the numbers seen for each field of the candidates
    devices: dict[str, DeviceRecord]


class Layer(NamedTuple):
    """A model is the mean of a few members, which are stacked along the first axis."""

    weight: Floats  # members, inputs, outputs
    bias: Floats  # members, 1, outputs


class Memory(NamedTuple):
    """The problems and configs of a small model's training; see `trainer._with_memory`."""

    positions: Floats  # a row for each problem
    blends: Floats  # what each adds to the embedding of a problem that is like it, and then to its quirks
    fingerprints: NDArray[np.int64]  # of the configs, in order
    quirks: Floats  # a row for each config


class Weights(NamedTuple):
    """A tower's first layer is SiLU, its last is linear, and those between are residual SiLU."""

    problem: list[Layer]
    candidate: list[Layer]
    padding: Floats  # what the padding of each size by each tile adds to a score
    memory: Memory | None


def damaged(place: str, cause: str) -> FormatError:
    return FormatError(f"{place}: {cause}. Restore the file, or make another with `tunewell train`.")


def to_bytes(description: Description, weights: Weights) -> bytes:
    """The same model always gives the same bytes."""
    tensors = {"padding": weights.padding}
    for tower in _TOWERS:
        for depth, layer in enumerate(getattr(weights, tower)):
            tensors |= {f"{tower}.{depth}.weight": layer.weight, f"{tower}.{depth}.bias": layer.bias}
    if weights.memory:
        tensors |= {f"memory.{name}": tensor for name, tensor in weights.memory._asdict().items()}
    data = safetensors.numpy.save(
        {name: np.ascontiguousarray(t, _dtype(name)[1]) for name, t in tensors.items()}
    )
    # The library would write metadata in an order that changes from run to run.
    header, body = _header_and_body(data, "the new model")
    text = json.dumps(_as_json(description), separators=(",", ":"), allow_nan=False)
    metadata = {"format": KIND, "version": str(VERSION), "checksum": digest(text, body), "model": text}
    head = json.dumps({"__metadata__": metadata, **header}, separators=(",", ":"), sort_keys=True).encode()
    head += b" " * (-len(head) % 8)
    return len(head).to_bytes(8, "little") + head + body


def read(path: str | os.PathLike[str]) -> bytes:
    """Stops one byte past the largest size allowed, which is enough for `from_bytes` to refuse the file."""
    try:
        with open(os.fspath(path), "rb") as file:
            return file.read(LARGEST_SELECTOR + 1)
    except OSError as error:
        raise FormatError(f"{path}: {error.strerror}. Name a file that `tunewell train` wrote.") from None


def from_bytes(data: bytes, place: str) -> tuple[Description, Weights]:
    """Any trouble with `data` is a `FormatError` that names `place`."""
    if len(data) > LARGEST_SELECTOR:
        raise damaged(place, f"is over the limit of {LARGEST_SELECTOR >> 20} MiB for a selector")
    header, body = _header_and_body(data, place)
    metadata = header.get("__metadata__")
    if not isinstance(metadata, dict) or metadata.get("format") != KIND:
        raise damaged(place, "is a safetensors file, but not a tunewell selector")
    version, text = str(metadata.get("version")), str(metadata.get("model"))
    if version != str(VERSION):
        if version.isascii() and version.isdigit() and version.strip("0"):
            raise NewerFormat(
                f"{place}: is version {version} of {KIND}, and this release reads up to {VERSION}. "
                "Upgrade tunewell."
            )
        raise damaged(place, f"has the version {version[:20]!r}, which no release wrote")
    if not text.isascii() or metadata.get("checksum") != digest(text, body):
        raise damaged(place, "is cut short or changed: its content does not match its checksum")
    try:
        stored = safetensors.deserialize(data)  # type: ignore[no-untyped-call, unused-ignore]
        tensors = {name: _widened(name, tensor) for name, tensor in stored}
        towers = [_tower(tensors, tower) for tower in _TOWERS]
        has_memory = any(name.startswith("memory.") for name in tensors)
        memory = Memory(*(tensors[f"memory.{name}"] for name in Memory._fields)) if has_memory else None
        description = _from_json(Description, loads(text), "model")
        return description, Weights(towers[0], towers[1], tensors["padding"], memory)
    except KeyError as error:
        raise damaged(place, f"lacks {error}") from None
    except Invalid as cause:
        raise damaged(place, f"its description {cause}") from None
    except (safetensors.SafetensorError, ValueError) as error:
        raise damaged(place, f"cannot be read: {error}") from None


def _header_and_body(data: bytes, place: str) -> tuple[dict[str, Any], bytes]:
    end = 8 + int.from_bytes(data[:8], "little")
    if data[8:9] != b"{":
        raise damaged(place, "is not a safetensors file, so it is not a tunewell selector")
    if end > len(data):
        raise damaged(place, "is cut short, or is not a tunewell selector")
    try:
        return loads(data[8:end].decode()), data[end:]
    except Invalid as cause:
        raise damaged(place, f"its header {cause}") from None
    except ValueError:
        raise damaged(place, "has a header that is not JSON") from None


def _dtype(name: str) -> tuple[str, str]:
    """As safetensors and NumPy spell it. Half precision is enough, except for terms that nearly cancel."""
    if name == "memory.fingerprints":
        return "I64", "<i8"
    return ("F32", "<f4") if name in ("memory.positions", "memory.blends") else ("F16", "<f2")


def _widened(name: str, tensor: dict[str, Any]) -> Any:
    stored, dtype = _dtype(name)
    if tensor["dtype"] != stored:
        raise ValueError(f"{name} is {tensor['dtype']}, not {stored}")
    values = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    values = values.astype(np.int64 if stored == "I64" else np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return values


def _tower(tensors: dict[str, Any], tower: str) -> list[Layer]:
    layers: list[Layer] = []
    while len(layers) < 2 or f"{tower}.{len(layers)}.weight" in tensors:
        layers.append(Layer(*(tensors[f"{tower}.{len(layers)}.{part}"] for part in Layer._fields)))
    return layers


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        value = value._asdict()  # type: ignore[attr-defined]
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list) else value


def _from_json(kind: Any, value: Any, path: str) -> Any:
    """`value` as the annotated type `kind`, or a ValueError that says where it differs."""
    found, origin, inner = type(value), typing.get_origin(kind), typing.get_args(kind)
    if origin is list and found is list:
        if inner[0] is str and set(map(type, value)) <= {str}:
            return value
        return [_from_json(inner[0], item, path) for item in value]
    if origin is dict and found is dict:
        return {name: _from_json(inner[1], item, f"{path}.{name}") for name, item in value.items()}
    if hasattr(kind, "_fields") and found is dict:
        return kind(*(_from_json(hint, value[name], f"{path}.{name}") for name, hint in _hints(kind).items()))
    is_scalar = origin not in (list, dict) and found in (inner or (kind,))
    if is_scalar and (found is not float or math.isfinite(value)):
        return value
    raise ValueError(f"{path} cannot be {str(value)[:40]}")
