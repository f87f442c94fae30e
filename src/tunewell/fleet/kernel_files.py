"""The files that a kernel needs, gathered on the client and laid out again on a worker."""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tunewell.core.errors import Error
from tunewell.core.state import once
from tunewell.runtime.finder import load_kernels
from tunewell.runtime.tunable import Tunable, declared

MOST_BYTES = 256 << 20

_OWN = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_MACHINE = ("/proc", "/sys", "/dev", "/etc")
_TOOLCHAINS = ("/usr", "/lib", "/bin", "/opt/rocm", "/opt/cuda")
_IMPORT = re.compile(rb"(?m)^\s+(?:from|import)\s+([A-Za-z_]\w*)")

_listeners: list[set[str]] = []


class KernelFiles(NamedTuple):
    """Paths are the client's absolute ones. A worker puts them below a folder, so relative ones fit."""

    contents: Mapping[str, bytes]
    executables: Sequence[str]
    search_path: Sequence[str]
    working_folder: str

    def unpack(self, folder: Path) -> None:
        places = {name: below(folder, name) for name in self.contents}
        for name in self.working_folder, *self.search_path:
            below(folder, name).mkdir(parents=True, exist_ok=True)
        for name, place in places.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(self.contents[name])
            place.chmod(0o700 if name in self.executables else 0o600)


def below(folder: Path, name: str) -> Path:
    parts = PurePosixPath(name).parts
    if not name.startswith("/") or ".." in parts or "\0" in name:
        raise Error(f"The file {name!r} would land outside its folder, so it is not unpacked.")
    return folder.joinpath(*parts[1:])


def load_traced(named: str | None, modules: Sequence[str]) -> tuple[list[Tunable], Traced]:
    """As `load_kernels`, with a note of all that it has read."""
    before = set(sys.modules)
    with _opened() as data:
        kernels = load_kernels(named, modules)
    imported = [module for name, module in list(sys.modules.items()) if name not in before]
    # Sources are read once, at first use. One that cannot be read is reported by whoever needs it.
    with _opened() as sources:
        for kernel in declared():  # One kernel may call another.
            with contextlib.suppress(Error):
                sources.update(_linked(kernel))
    return kernels, Traced(imported, data, sources)


class Traced(NamedTuple):
    imported: Sequence[Any]  # modules
    data: set[str]  # The files that importing them has read.
    sources: set[str]

    def files(self, extra: Iterable[Path]) -> KernelFiles:
        installed = _installed()
        code, search_path = _code(self.imported, installed)
        links = {os.path.realpath(folder): folder for folder in search_path}
        roots = [*search_path, *links, os.getcwd()]
        names = {*code, *map(str, extra)}
        names.update(name for name in self.data if _is_in_plain_view(name, roots, installed))
        names.update(
            name
            for name in self.sources
            if _is_in_plain_view(name, roots, installed)
            or not _within(name, [*_TOOLCHAINS, *installed, *_MACHINE])
        )
        # The client may have resolved a link that the worker's copy does not have.
        for real, folder in links.items():
            names.update([folder + name.removeprefix(real) for name in names if _within(name, [real])])
        sizes = {name: os.path.getsize(name) for name in sorted(names) if os.path.isfile(name)}
        if sum(sizes.values()) > MOST_BYTES:
            raise Error(
                f"The kernel's files come to over {MOST_BYTES >> 20} MiB, which is too much to send. The "
                f"largest is {max(sizes, key=sizes.__getitem__)}. Read it in `inputs`, from a place that "
                "the workers have."
            )
        return KernelFiles(
            {name: Path(name).read_bytes() for name in sizes},
            [name for name in sizes if os.access(name, os.X_OK)],
            search_path,
            os.getcwd(),
        )


def _linked(kernel: Tunable) -> Iterator[str]:
    """Reads the kernel's sources, and names the files that only its linker would open."""
    for member in kernel._declaration.solvers:
        yield from member.program.linked_files()


def _code(modules: Sequence[Any], installed: Sequence[str]) -> tuple[set[str], list[str]]:
    """The files of the modules that are not installed, and the folders that they are imported from."""
    files: set[str] = set()
    tops: dict[Path, None] = {}
    for module in modules:
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if isinstance(spec, importlib.machinery.ModuleSpec) and spec.has_location and spec.origin:
            file = Path(os.path.abspath(spec.origin))
            depth = spec.name.count(".") + bool(spec.submodule_search_locations)
            if not _within(str(file), installed) and depth < len(file.parents):
                files.add(str(file))
                tops[[file, *file.parents][depth]] = None
    # A function may import more when it is called: the rest of its package, or a module beside it.
    waiting = list(tops)
    for top in waiting:
        for file in top.rglob("*.py") if top.is_dir() else [top]:
            files.add(str(file))
            for name in _IMPORT.findall(file.read_bytes()) if file.is_file() else ():
                for other in top.parent / f"{name.decode()}.py", top.parent / name.decode():
                    if other not in waiting and (other.suffix or (other / "__init__.py").is_file()):
                        waiting.append(other)
    folders = {str(top.parent) for top in tops}
    in_order = [folder for entry in sys.path if (folder := os.path.abspath(entry)) in folders]
    return files, list(dict.fromkeys([*in_order, *sorted(folders)]))


def _installed() -> list[str]:
    """What a worker has its own copy of."""
    paths = sysconfig.get_paths()
    return [
        _OWN,
        site.getusersitepackages(),
        *site.getsitepackages(),
        *(paths[name] for name in ("stdlib", "platstdlib", "scripts")),
        *(entry for entry in sys.path if entry.endswith("-packages")),
    ]


def _is_in_plain_view(name: str, roots: Sequence[str], installed: Sequence[str]) -> bool:
    """Hidden files are settings and secrets, and a working folder of `/` does not make all the project's."""
    return (
        not _within(name, [*installed, *_MACHINE])
        and not name.endswith(".pyc")
        and any(_within(name, [root]) and "/." not in name.removeprefix(root) for root in roots)
    )


def _within(name: str, folders: Iterable[str]) -> bool:
    return name.startswith(tuple(folder + os.sep for folder in folders))


@contextlib.contextmanager
def _opened() -> Iterator[set[str]]:
    """The files that Python opens for reading meanwhile, whichever backend or script does it."""
    _listen()
    names: set[str] = set()
    _listeners.append(names)
    try:
        yield names
    finally:
        _listeners.pop()


@once
def _listen() -> None:
    def hear(event: str, details: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and _listeners
            and not isinstance(details[0], int)
            and not details[2] & os.O_ACCMODE
        ):
            _listeners[-1].add(os.path.abspath(os.fsdecode(details[0])))

    sys.addaudithook(hear)
