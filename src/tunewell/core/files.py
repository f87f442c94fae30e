"""Files that are whole or absent, and whose damage is found before their content is used."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from tunewell.core.errors import FormatError, NewerFormat
from tunewell.core.homes import NOT_FOR_EVERYONE, mode_for

# Marks a file that is still being written. One that is left over is safe to delete.
PARTIAL_SUFFIX = ".partial"


def discard(path: str | Path) -> None:
    """Delete a file if that can be done: failed clean-up never fails a call."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def delete(path: str | Path) -> None:
    """Delete a file, or raise. Another process may have been first."""
    try:
        os.unlink(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """With its missing parents, which allow no more than it does."""
    if not os.path.isdir(folder):
        mode &= mode_for(folder)
        if folder.parent != folder and not os.path.lexists(folder.parent):
            make_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)


@contextlib.contextmanager
def naming(place: str | Path) -> Iterator[None]:
    """Makes an `OSError` name `place`, where it names a partial file or, as a failed write does, none."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL_SUFFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(place)) from None
        raise


@contextlib.contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """An unused name next to `path`, to fill and then rename. Whatever is left there is deleted."""
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    try:
        with naming(path):
            yield partial
    finally:
        discard(partial)


def write_whole(
    path: Path, data: bytes, *, replace: bool = True, durable: bool = False, is_code: bool = False
) -> bool:
    """Write `path` atomically. Without `replace` an existing file stays, and the result is False.

    `durable` waits for the disk, which only matters if the machine itself goes down. Code is never
    made world-writable, whatever the umask, since it would then not be loaded.
    """
    mode = NOT_FOR_EVERYONE if is_code else 0o777
    make_folder(path.parent, mode)
    with partial_beside(path) as partial:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o666)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if not replace:
            try:
                os.link(partial, path)  # Atomic on network mounts too, and needs no lock.
                return True
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                if path.exists():  # This file system has no hard links.
                    return False
        os.replace(partial, path)
    return True


def seal(kind: str, version: int, body: bytes) -> bytes:
    """`body` under one line of JSON that gives its format, version and checksum."""
    header = {"format": kind, "version": version, "sha256": hashlib.sha256(body).hexdigest()}
    return json.dumps(header).encode() + b"\n" + body


def unseal(kind: str, version: int, data: bytes, place: str | Path) -> bytes:
    """The body that `seal` was given. Any other bytes are a `FormatError` that names `place`."""
    line, _, body = data.partition(b"\n")
    try:
        header = json.loads(line[:4096])
        found = header["version"] if header["format"] == kind else None
    except (ValueError, TypeError, KeyError, RecursionError):
        found = None
    if type(found) is int and found > version:
        raise NewerFormat(
            f"{place}: is version {found} of {kind}, and this release reads up to {version}. Upgrade "
            "tunewell."
        )
    if found != version:
        raise FormatError(f"{place}: line 1 is not the header of a {kind} file. Delete or restore the file.")
    if data != seal(kind, version, body):
        raise FormatError(f"{place}: its content does not match its checksum. Delete or restore the file.")
    return body
