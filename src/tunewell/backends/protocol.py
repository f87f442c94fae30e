"""What a kind of source must do. A new backend is a `Source`, its `Program` and their `Variant`s."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from tunewell.core.arrays import Array
from tunewell.core.device import Device
from tunewell.core.domain import Parameter
from tunewell.core.records import NOTHING, Build, Config, Problem

if TYPE_CHECKING:
    from tunewell.backends.launching import Launching
    from tunewell.toolchain.binaries import Shelf

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

AUTOCAST = "torch.autocast"
ORDINARY_ALIGNMENT = 16  # The least that NumPy gives a new array, and the most that a GPU's loads need.


class Call(NamedTuple):
    """Arguments that a program has accepted."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]  # All of them by name, with the defaults of those left out.
    arrays: dict[str, Array]
    outputs: tuple[str, ...]  # What a candidate may write.
    declared: tuple[str, ...]  # Those outputs that the source says it does write.
    open: tuple[str, ...]  # Arrays whose dtype the source leaves open.
    launching: Launching | None = None  # Where trials run in the caller, on PyTorch tensors.
    accumulated: Collection[str] = ()  # Outputs that it may add to by atomics, which their caller clears.
    grid: tuple[int, ...] = ()  # Extents that the kernel can see beside its arguments.
    indices: Collection[str] = ()  # Arrays whose values go into addresses, where the source shows that.
    modes: Mapping[str, Any] = NOTHING  # What else belongs to the problem, such as `AUTOCAST`.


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

    def aligned_to(self, alignment: int) -> Watch:
        return self._replace(sensitivity=self.sensitivity._replace(alignment=alignment))


class Remote(NamedTuple):
    """How the worker runs a variant: `runner` names a module whose `Runner` takes the rest."""

    runner: str
    details: Mapping[str, Any]
    arguments: Sequence[int | float | str]  # A string stands for the address of the array of that name.
    returned: Callable[[Any], Any]  # Gives the worker's plain answer its type back.


Refused = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Variant(Protocol):
    """One config, ready to run."""

    @property
    def identity(self) -> Hashable:
        """Equal for variants that are the same code, which need timing only once."""

    @property
    def binary(self) -> list[str]:
        """The name that a bundle knows its binary by, and a digest of that binary. Empty if it has none."""

    @property
    def is_shipped(self) -> bool:
        """Whether it came from a bundle."""

    def launcher(self) -> Callable[..., Any]:
        """A function that runs it in this process. Raises `BuildError` if it cannot be loaded."""

    def quick_launcher(self, shelf: Shelf, refused: Refused) -> Callable[..., Any]:
        """As `launcher`, for many calls. Arguments that it does not take go to `refused`."""

    def remote(self, call: Call, shelf: Shelf) -> Remote | None:
        """None if its trials run in the caller."""


# Called with the gate's key for the arguments (None if it has none), then the arguments.
Miss = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Gate(Protocol):
    """The warm path: a table from what matters about some arguments to the variant that runs them."""

    @property
    def call(self) -> Callable[..., Any]: ...

    def remember(self, key: Any, variant: Any, call: Call) -> None: ...


class Program(Protocol):
    """A source that has been read. Its methods are safe in any thread."""

    @property
    def names(self) -> Sequence[str]:
        """The arguments that can be passed by position, in order."""

    @property
    def compiles(self) -> bool: ...

    @property
    def build(self) -> Build: ...

    @property
    def about(self) -> Mapping[str, Any]:
        """The build in words, which `explain` compares."""

    @property
    def sensitivity(self) -> Sensitivity: ...

    def device(self) -> Device: ...

    def is_capturing(self) -> bool:
        """Whether the device is recording a graph, when nothing may be timed or waited for."""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Raises `ArgumentError` if the arguments do not fit."""

    def variant_name(self, config: Config, call: Call, problem: Problem) -> Hashable:
        """Equal where `variant` would give the same. It is quick, and touches no file."""

    def variant(self, config: Config, call: Call, problem: Problem, shelf: Shelf) -> Variant:
        """Raises `BuildError` or `NoCompiler`. `problem` has the actual values."""

    def is_at_hand(self, config: Config, call: Call, problem: Problem, shelf: Shelf) -> bool:
        """Whether `variant` has a binary, or a compiler, to go by. It builds nothing."""

    def preparations(self, shelf: Shelf) -> Sequence[Callable[[], object]]:
        """Slow set-up that a search may do beside its first compiles."""

    def gate(self, watch: Watch, miss: Miss, shelf: Shelf) -> Gate: ...

    def probes(self) -> Probes: ...


class Listing(NamedTuple):
    """What the compiler made of one config."""

    assembly: str  # Empty if the driver shows none.
    entry: str = ""  # The kernel's symbol in it. Without one, all of the assembly counts.
    log: str = ""
    image: bytes = b""  # Stands in for the assembly where there is none.
    resources: Mapping[str, int] = {}  # What the driver adds: `registers`, `spills`, `shared_memory`.


@runtime_checkable
class Compiled(Protocol):
    """What a program that is compiled from C-like text offers besides, for `inspect` and `export`."""

    @property
    def bare_texts(self) -> Sequence[str]:
        """The source and its own headers, without comments."""

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> Listing:
        """Raises as `variant` does, and needs no device. A hint may have a value that the space lacks."""

    def recipe(self, config: Config, problem: Problem) -> Recipe: ...


class Recipe(NamedTuple):
    """How a program without Python builds and launches one config."""

    macros: Sequence[str]  # NAME=text
    templated: Collection[str]  # Names that a template declares too.
    flags: Sequence[str]
    # Each of `grid`, `block` and `shared` that follows from the config and the problem alone.
    launch: Mapping[str, Sequence[int] | int] = {}


class Probes(NamedTuple):
    """How to measure a device's limits. `run` returns `gflops` by dtype and `bandwidth` by level."""

    version: int
    run: Callable[[Shelf], dict[str, Any]]


class Source(ABC):
    """What a user declares. Making one reads no file and starts nothing."""

    @abstractmethod
    def _read(self, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]) -> Program: ...


def declaring_module() -> Mapping[str, Any]:
    """The globals of the code that is declaring a kernel or a source."""
    frame = sys._getframe(1)
    while (
        frame.f_back and frame.f_code.co_name != "<module>" and frame.f_code.co_filename.startswith(_PACKAGE)
    ):
        frame = frame.f_back
    return frame.f_globals


def declaring_folder() -> str:
    file = declaring_module().get("__file__")
    return os.path.dirname(os.path.abspath(file)) if isinstance(file, str) else os.getcwd()
