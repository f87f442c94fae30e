"""Keeps this process's threads and forks from undoing SQLite's file locks."""

from tunewell.core.state import lock_that_forks_wait_for

# Closing any descriptor of a file drops all of this process's locks on it, SQLite's among them. So this is
# held both while SQLite holds a lock and while a file that may be a SQLite database is open.
# A child made in mid-transaction would think the file locked for ever.
file_guard = lock_that_forks_wait_for()
