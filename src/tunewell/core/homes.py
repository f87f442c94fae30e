"""Where home is by default, and the permissions that a home is made with."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from tunewell.core.notices import warn_once

NOT_FOR_EVERYONE = 0o775  # The umask decides about the group, so that a team can share a home.
_PRIVATE = 0o700
_NAME = "tunewell"
_NOWHERE = Path(os.devnull, _NAME)  # Nothing can be read or made there.

named_homes: set[Path] = set()  # Those that options have named in this process.


def default_home() -> Path:
    """In the user's cache folder. With none, as in many containers, in the temporary folder."""
    if home := _in_cache_folder():
        return home
    home = _in_temporary_folder()
    outcome = f"results are kept in {home}" if home != _NOWHERE else "nothing is kept when this process ends"
    # The topic is that of a home that cannot be written, so that there is one warning in all.
    warn_once(
        ("unusable", str(home)),
        f"HOME is not set, and user {os.getuid()} has no home folder, so {outcome}. "
        "Set TUNEWELL_HOME to a folder that lasts.",
    )
    return home


def mode_for(folder: Path) -> int:
    """The most that a new folder may allow. Any writer may be the first to need a home."""
    if folder.name.startswith(_NAME):  # This spares other folders the look-ups.
        home = _in_cache_folder()
        if os.path.realpath(folder) == os.path.realpath(home) if home else folder.name == _temporary_name():
            return _PRIVATE
    return NOT_FOR_EVERYONE if folder in named_homes else 0o777


def has_cache_folder() -> bool:
    """Whether the user has one that can be written, as some libraries take for granted."""
    home = _in_cache_folder()
    return home is not None and os.access(next(filter(os.path.exists, home.parents)), os.W_OK)


def _in_cache_folder() -> Path | None:
    import platformdirs

    with contextlib.suppress(RuntimeError):  # Older versions return a path that starts with `~` instead.
        if (home := platformdirs.user_cache_path(_NAME, appauthor=False)).is_absolute():
            return home
    return None


def _in_temporary_folder() -> Path:
    """Its name can be guessed, so it is taken at once, and used only while it is this user's alone."""
    import tempfile

    with contextlib.suppress(OSError):
        home = Path(tempfile.gettempdir(), _temporary_name())
        home.mkdir(_PRIVATE, exist_ok=True)
        status = home.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return home
    return _NOWHERE


def _temporary_name() -> str:
    return f"{_NAME}-{os.geteuid()}"
