"""Keeps other users of the machine from choosing the code that this process loads."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Sequence
from pathlib import Path

_USUAL_SCRATCH_ROOTS = ("/tmp", "/var/tmp", "/dev/shm")


def is_world_writable(path: Path) -> bool:
    return bool(_mode(path) & stat.S_IWOTH)


def exposure(path: Path, status: os.stat_result) -> Path | None:
    """The world-writable file or folder through which any user could have put the file `path` there.

    Folders such as /tmp are above many a sound file, so they count only where the file may be a stranger's.
    """
    if status.st_mode & stat.S_IWOTH:
        return path
    is_ours = status.st_uid in (0, os.geteuid())
    is_the_teams = is_ours or status.st_gid in (os.getegid(), *os.getgroups())
    for spelling in dict.fromkeys([path.absolute(), Path(os.path.realpath(path))]):
        for height, folder in enumerate(spelling.parents):
            if (mode := _mode(folder)) & stat.S_IWOTH:
                # In a sticky folder anyone can add an entry, but only its owner can replace one.
                is_sticky = bool(mode & stat.S_ISVTX)
                is_safe = (is_sticky and is_ours) if height == 0 else (is_sticky or is_the_teams)
                if not is_safe:
                    return folder
    return None


def bundle_refusal(path: Path) -> str | None:
    """Why the binaries of this bundle must not be used, with the remedy. None if they may be."""
    try:
        place = exposure(path, path.stat())
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})."
    if place is None:
        return None
    remedy = "run `chmod o-w` on it" if place == path else "move it to a folder that is not world-writable"
    return (
        f"Any user can write to {place}, so no binary is taken from {path}. "
        f"If you trust the bundle, {remedy}."
    )


def scratch_root(preferred: Sequence[str] = ()) -> str:
    """Where to make a temporary folder for code: the first place in which nobody else could swap it."""
    import tempfile

    usual = tempfile.gettempdir()
    for root in *preferred, usual, *_USUAL_SCRATCH_ROOTS:
        real = Path(os.path.realpath(root))
        modes = [_mode(folder) & (stat.S_IWOTH | stat.S_ISVTX) for folder in (real, *real.parents)]
        if stat.S_IWOTH not in modes and os.access(real, os.W_OK | os.X_OK):
            return str(real)
    raise PermissionError(errno.EPERM, "Any user can replace what is in it, as it has no sticky bit", usual)


def _mode(path: str | Path) -> int:
    try:
        return os.stat(path).st_mode
    except OSError:
        return 0
