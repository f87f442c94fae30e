"""Python imports this as it starts, since adoption puts its folder first on PYTHONPATH."""

import os
import sys


def _install_hook() -> None:
    try:
        from tunewell.startup.hook import install
    except (ImportError, SyntaxError):
        return  # This is another Python, which lacks tunewell.
    install()


def _run_hidden() -> None:
    """The program sees the path that it would have had, and any `sitecustomize` of its own."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != folder]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # The import that is under way expects to find one.


try:
    _run_hidden()  # First, since it may be what puts tunewell on the path.
finally:
    _install_hook()
