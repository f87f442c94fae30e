"""Writers take turns at one file, with no help from file locks.

The turn is a folder beside the file that holds one ticket, and the ticket is also the file's next version.
A writer publishes by renaming its ticket into place. Whoever tires of waiting deletes the ticket, so a
stopped writer that wakes up cannot undo the work of those who passed it: it starts again.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tunewell.core.claims import polls
from tunewell.core.files import PARTIAL_SUFFIX, discard, make_folder, naming

Result = TypeVar("Result")

MOST_WAIT_SECONDS = 60.0
_LEASE_SECONDS = 0.5  # Short, since losing a turn costs only time. It doubles with each loss.
_BYTES_A_SECOND = 4e6
_LONGEST_LEASE_SECONDS = 8.0  # For a small file: a dead writer holds nobody up for longer.
_TAKEN = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ESTALE, errno.EBUSY)


class Turn:
    """The right to change `path`."""

    def __init__(self, path: Path, ticket: Path) -> None:
        self.path = path
        self.ticket = ticket
        self.published = False

    def publish(self, data: bytes | None = None) -> None:
        """Put the ticket in the file's place, after filling it with `data` if that is given."""
        with open(self.ticket, "r+b") as file:
            if data is not None:
                file.write(data)
                file.flush()
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), self.path.stat().st_mode & 0o777)
            os.fsync(file.fileno())
        os.replace(self.ticket, self.path)
        self.published = True


def in_turn(path: Path, change: Callable[[Turn], Result], *, rewrites: bool = True) -> Result:
    """Run `change` while no other writer's does. It runs again if the turn was taken away meanwhile."""
    path = Path(os.path.realpath(path))  # A link to the file stays a link.
    make_folder(path.parent)
    size = 0
    with contextlib.suppress(FileNotFoundError):
        size = path.stat().st_size * rewrites
        if not os.access(path, os.W_OK):  # Renaming would get round the file's own permissions.
            raise PermissionError(errno.EACCES, "The database is read-only", str(path))
    folder = path.with_name(f".{path.name[:100]}.turn")
    work_seconds = size / _BYTES_A_SECOND
    deadline = time.monotonic() + MOST_WAIT_SECONDS + 10 * work_seconds
    lease = _LEASE_SECONDS + 8 * work_seconds  # The writers may be sharing a few cores.
    while True:
        turn = Turn(path, folder / f"{int(lease * 1000)}-{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
        try:
            with naming(path):
                _wait_for(turn, deadline, max(_LONGEST_LEASE_SECONDS, 4 * work_seconds))
                try:
                    return change(turn)
                except OSError:
                    if turn.published or turn.ticket.exists() or time.monotonic() > deadline:
                        raise
                    lease *= 2
        finally:
            _clear(turn.ticket)


def _wait_for(turn: Turn, deadline: float, longest_lease: float) -> None:
    folder = turn.ticket.parent
    first_seen: dict[str, float] = {}
    for _ in polls(deadline, 0.001, 0.02):
        try:
            holders = os.listdir(folder)
        except OSError as error:
            if error.errno not in _TAKEN:
                raise
            holders = []
        if not holders and _take(turn.ticket):
            return
        now = time.monotonic()
        for name in holders:
            # Timed by this process's own clock: another machine's may be far off.
            asked = name.partition("-")[0]
            lease = min(int(asked) / 1000, longest_lease) if asked.isdecimal() else _LEASE_SECONDS
            if now - first_seen.setdefault(name, now) > lease:
                discard(folder / name)
    advice = f"Other writers kept the database busy. If none is running, delete {folder}"
    raise TimeoutError(errno.ETIMEDOUT, advice, str(turn.path))


def _take(ticket: Path) -> bool:
    """Renaming a folder succeeds only onto nothing or an empty one, so just one writer can."""
    mine = ticket.parent.with_name(f"{ticket.parent.name}.{ticket.name}")
    mine.mkdir()
    try:
        (mine / ticket.name).touch()
        with contextlib.suppress(OSError):  # Whoever may write beside the file may clear a dead ticket.
            mine.chmod(mine.parent.stat().st_mode & 0o2777)
        os.rename(mine, ticket.parent)
    except BaseException as error:
        _clear(mine / ticket.name)
        if not isinstance(error, OSError) or error.errno not in _TAKEN:
            raise
        return ticket.exists()  # A network mount may report a rename that worked as failed.
    return True


def _clear(ticket: Path) -> None:
    discard(ticket)
    with contextlib.suppress(OSError):
        ticket.parent.rmdir()
