import multiprocessing
import os

import pytest

import tunewell as tw

# Triton reads TRITON_INTERPRET when it is imported, so test_suites.py gives each suite a process.
collect_ignore = [name for name in ("launched", "compiled") if name != os.environ.get("AUTOTUNE_SUITE")]


@pytest.fixture
def adopt(monkeypatch):
    """`tunewell.triton.adopt`. All that it changes in this process is undone after the test."""
    import triton
    from triton.runtime.autotuner import Autotuner, Heuristics
    from triton.runtime.interpreter import InterpretedFunction

    from tunewell.core import options
    from tunewell.triton import adoption, plain_kernels

    for kind in Autotuner, Heuristics, triton.JITFunction, InterpretedFunction:
        monkeypatch.setattr(kind, "__getitem__", kind.__getitem__)
    monkeypatch.setattr(Autotuner.run, "__code__", Autotuner.run.__code__)
    monkeypatch.setattr(Autotuner, "run", Autotuner.run)
    monkeypatch.setattr(triton.compiler, "compile", triton.compiler.compile)
    for module in adoption, plain_kernels:
        monkeypatch.setattr(module, "_originals", {})
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])
    monkeypatch.setenv(options.ADOPTING, "1")
    monkeypatch.setitem(multiprocessing.current_process()._config, "tunewell", None)
    callbacks = list(options.after_configure)
    yield adoption.adopt
    plain_kernels.forget()
    options.after_configure[:], options.after_rules[:] = callbacks, []


@pytest.fixture
def adopted(adopt):
    adopt()


@pytest.fixture
def rules(tmp_path):
    """Puts the rules with this text in force."""

    def write(text):
        (path := tmp_path / "rules.toml").write_text(text)
        tw.configure(rules=path)

    return write
