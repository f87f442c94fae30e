import pytest
from stub_driver import TARGETS, Driver
from stub_gpu import H100, MI300
from triton.compiler.compiler import max_shared_mem
from triton_kernels import use_driver


@pytest.fixture
def driver(monkeypatch):
    def install(target="sm_90", *cards):
        made = Driver(TARGETS[target], *(cards or [H100 if target == "sm_90" else MI300]))
        use_driver(monkeypatch, made)
        max_shared_mem.cache_clear()  # Triton remembers an earlier driver's.
        return made

    return install


@pytest.fixture
def fresh_cache(monkeypatch, tmp_path_factory):
    """Triton's own cache is empty, and is so again after each call of this."""

    def empty():
        monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path_factory.mktemp("triton")))
        return folder

    empty()
    return empty
