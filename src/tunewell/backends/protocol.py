"""What a kind of source must do. A new backend is a `Source`, its `Program` and their `Variant`s."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tunewell.core.call import Call, Place
from tunewell.core.domain import Outline, Parameter
from tunewell.core.errors import Error
from tunewell.core.records import Build, Config, Problem

if TYPE_CHECKING:
    from tunewell.toolchain.assembly.output import Output
    from tunewell.toolchain.binaries import Shelf

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

AUTOCAST = "torch.autocast"
ORDINARY_ALIGNMENT = 16  # The least that NumPy gives a new array, and the most that a GPU's loads need.
MOST_ENTRIES = 1 << 16  # The most in any table of the warm path.

# A factor of 0 or 1 hides whatever is done with it, so each is a kind of its own. Others give None.
real_kind: Callable[[Any], int | None] = {0.0: 0, 1.0: 1}.get


def fields_kind(kinds: Callable[[Any], int] | None, values: Any) -> Hashable:
    """For a struct's `item()`. Each integer in it may be a size, and each real a factor."""
    if kinds is None:
        return None
    values = values if isinstance(values, tuple | list) else values.tolist()
    others = [
        real_kind(each) if isinstance(each, float | complex | bytes) else fields_kind(kinds, each)
        for each in values
        if not isinstance(each, int)
    ]
    return kinds(tuple([each for each in values if isinstance(each, int)])), *others


class Sensitivity(NamedTuple):
    """What about a call can make a config go wrong, beside its dtypes, layouts and numbers."""

    alignment: int = 1  # Addresses that are multiples of this are all alike to it.
    sees_extents: bool = False  # Whether it is told its arrays' shapes.
    specialised: frozenset[str] = frozenset()  # Arguments that give other code for each value.
    reads_problem: bool = False  # Whether its code may depend on the key's actual values.
    is_opaque: bool = False  # Whether it can change while its build stays the same.
    heeds_autocast: bool = False
    heeds_place: bool = True  # Whether it runs on the device that its tensors are on.


class Watch(NamedTuple):
    """What a gate must tell calls apart by, beyond all that `bind` checks."""

    exact: frozenset[str] = frozenset()  # Arguments whose values count, or whose shapes and strides do.
    # For each of the others: from its value or shape to a number for its kind of size and its bucket.
    # It is negative for a shape with an axis of 1, whose strides must then tell its layout.
    kinds: Callable[[str], Mapping[Any, int]] | None = None
    bucketed: frozenset[str] = frozenset()
    sensitivity: Sensitivity = Sensitivity()
    constrained: frozenset[str] = frozenset()  # Numbers whose kinds also tell which configs they allow.


class Remote(NamedTuple):
    """How the worker runs a variant: `runner` names a module whose `Runner` takes the rest."""

    runner: str
    details: Mapping[str, Any]
    arguments: Sequence[int | float | str]  # A string stands for the address of the array of that name.
    returned: Callable[[Any], Any]  # Gives the worker's plain answer its type back.


class Runner(Protocol):
    """A variant in the worker. It is made from `Remote.details`, and the arguments with arrays' addresses."""

    nanoseconds: float  # How long the last `run` took, without any copying to or from a device.

    def run(self) -> Any:
        """Runs it once, and gives what it returned."""

    def time(self, calls: int, restores: Sequence[tuple[int, int, int]]) -> float:
        """Nanoseconds for one call, over `calls` of them. Each follows the copies (to, from, bytes)."""


Refused = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Variant(ABC):
    """One config, ready to run. The defaults suit one with no binary, whose trials run in the caller."""

    identity: Hashable  # Equal for variants that are the same code, which need timing only once.
    # The name that a bundle knows its binary by, and a digest of that binary.
    binary: list[str] = []  # noqa: RUF012 - nothing changes it
    is_shipped = False  # Whether it came from a bundle.

    @abstractmethod
    def launcher(self) -> Callable[..., Any]:
        """A function that runs it in this process. Raises `BuildError` if it cannot be loaded."""

    def quick_launcher(self, shelf: Shelf, refused: Refused) -> Callable[..., Any]:
        """As `launcher`, for many calls. Arguments that it does not take go to `refused`."""
        return self.launcher()

    def remote(self, call: Call, shelf: Shelf) -> Remote | None:
        """How the worker runs it. None if its trials run in the caller."""
        return None


# Called with the gate's key for the arguments (None if it has none), then the arguments.
OnMiss = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Gate(Protocol):
    """The warm path: a table from what matters about some arguments to the variant that runs them."""

    @property
    def call(self) -> Callable[..., Any]: ...

    def remember(self, key: Any, variant: Any, call: Call) -> None: ...


class Program(ABC):
    """A source that has been read. Its methods are safe in any thread.

    The defaults suit a backend that builds nothing, and whose trials run in the caller.
    """

    runs_in_worker = False  # Whether its trials run in the worker process.
    has_binaries = False  # Whether tunewell compiles it, so that it can be bundled, inspected and exported.
    has_misfits = False  # Whether `misfit` is worth asking.
    has_outlines = False  # Whether `outline_for` is worth asking.
    has_replay = False  # Whether `record` is worth asking.
    names: Sequence[str]  # The arguments that can be passed by position, in order.
    sensitivity: Sensitivity
    bare_texts: Sequence[str] = ()  # With `has_binaries`: the source and its own headers, without comments.

    @property
    @abstractmethod
    def build(self) -> Build:
        """Digests of all that its results depend on."""

    @property
    @abstractmethod
    def about(self) -> Mapping[str, Any]:
        """The build in words, which `explain` compares."""

    @property
    def arguments(self) -> Sequence[str]:
        """`names`, and those that can only be passed by keyword."""
        return self.names

    @property
    def builds_ahead(self) -> bool:
        """Whether making a variant compiles it, so that a search should make several in parallel."""
        return self.has_binaries

    @abstractmethod
    def place(self) -> Place:
        """Where a call would run now if its arguments had no say."""

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Raises `ArgumentError` if the arguments do not fit."""

    def outline_for(self, call: Call) -> Outline | None:
        """The configs for this call, where they are not the space's. Only with `has_outlines`."""
        raise NotImplementedError

    def misfit(self, config: Config, call: Call, read: set[str]) -> str | None:
        """Why the device cannot launch this config for this call. `read` gains the names that it looks at."""
        return None

    @abstractmethod
    def variant_name(self, config: Config, call: Call) -> Hashable:
        """Equal where `variant` would give the same. It is quick, and touches no file."""

    @abstractmethod
    def variant(self, config: Config, call: Call, shelf: Shelf) -> Variant:
        """Raises `BuildError` or `NoCompiler`. The code may depend on `call.actual`."""

    def is_at_hand(self, config: Config, call: Call, shelf: Shelf) -> bool:
        """Whether `variant` has a binary, or a compiler, to go by. It builds nothing."""
        return True

    def is_compiled(self, config: Config, call: Call, shelf: Shelf) -> bool:
        """Whether `variant` is known to need no compile, which makes this config cheaper to try."""
        return False

    def stock(self, configs: Iterable[Config], call: Call, shelf: Shelf, for_checks: bool) -> None:
        """Leaves in home what a bundle needs of these configs, if `variant` does not do that itself.

        `for_checks` is for configs that a server compares others with, whichever has won.
        """
        return

    def preparations(self, shelf: Shelf) -> Sequence[Callable[[], object]]:
        """Slow set-up that a search may do beside its first compiles."""
        return ()

    @abstractmethod
    def gate(self, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate: ...

    def probes(self, call: Call) -> Probes | None:
        """How to measure the limits of the device that this call runs on. None for the CPU."""
        return Probes(0, _no_peaks) if call.launching and call.launching.accelerator else None

    def record(self, call: Call, configs: Sequence[Config]) -> dict[str, Any]:
        """JSON that a miss must hold, by argument, for what is neither an array nor a scalar.

        An object with the field `replay` is later given to `replay`.
        """
        return {}

    def replay(self, name: str, recorded: Mapping[str, Any]) -> Any:
        """The argument that `record` described. Only with `has_replay`."""
        raise NotImplementedError

    def linked_files(self) -> Sequence[str]:
        """The files that only its linker would open, which a remote worker needs too."""
        return ()

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> Output:
        """For `inspect`, and only with `has_binaries`. It raises as `variant` does, and needs no device.

        A hint may have a value that the space lacks.
        """
        raise NotImplementedError

    def recipe(self, config: Config, problem: Problem) -> Recipe:
        """For `export`, and only with `has_binaries`."""
        raise NotImplementedError


def _no_peaks(shelf: Shelf) -> dict[str, Any]:
    raise Error("The peaks of a GPU are measured only for tw.CUDA, tw.HIP and tw.OpenCL kernels.")


class Recipe(NamedTuple):
    """How a program without Python builds and launches one config."""

    macros: Sequence[str]  # NAME=text
    templated: Collection[str]  # Names that a template declares too.
    flags: Sequence[str]
    has_tuned_flags: bool
    # Each of `grid`, `block` and `shared` that follows from the config and the problem alone.
    launch: Mapping[str, Sequence[int] | int] = {}


class Probes(NamedTuple):
    """How to measure a device's limits. `run` returns `gflops` by dtype and `bandwidth` by level."""

    version: int
    run: Callable[[Shelf], dict[str, Any]]


class Reading(NamedTuple):
    """What a source is read for."""

    kernel: str
    parameters: Mapping[str, Parameter]
    key: Collection[str]
    shelf: Callable[[], Shelf]  # It keeps what a compiler said of the source to an earlier process.


class Source(ABC):
    """What a user declares. Making one reads no file and starts nothing."""

    def _paired(self, parameters: Mapping[str, Parameter]) -> None:  # noqa: B027 - most need do nothing
        """What must be done as soon as a kernel is declared with it, before any call."""

    @abstractmethod
    def _read(self, reading: Reading) -> Program: ...


def declaring_module() -> Mapping[str, Any]:
    """The globals of the code that is declaring a kernel or a source."""
    frame = sys._getframe(1)
    while (
        frame.f_back and frame.f_code.co_name != "<module>" and frame.f_code.co_filename.startswith(_PACKAGE)
    ):
        frame = frame.f_back
    return frame.f_globals
