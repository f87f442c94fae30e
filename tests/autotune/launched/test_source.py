"""What is read from a kernel's source: when its decisions hold, and which arguments it writes."""

import importlib.util
import itertools
import textwrap

import pytest
import triton
from projects import finish
from triton_kernels import IS_INTERPRETED, Clock, blocks, zeros

import tunewell as tw
from tunewell.backends.triton.accesses import accesses_of
from tunewell.toolchain.python_code import code_digest
from tunewell.triton import autotune

HEAD = "import triton\nimport triton.language as tl\n"
SCALED = '''
STEP = tl.constexpr(1)
UNUSED = 1

@triton.jit
def stepped(values):
    return values + STEP

@triton.jit
def kernel(x, n, BLOCK: tl.constexpr):
    """Adds a step."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # where
    tl.store(x + at, stepped(tl.load(x + at, mask=at < n)), mask=at < n)
'''
_numbers = itertools.count()


@pytest.fixture
def loaded(tmp_path):
    def load(text):
        path = tmp_path / f"module{next(_numbers)}.py"
        path.write_text(HEAD + textwrap.dedent(text))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    return load


def launched(jitted, **keywords):
    """The winner's BLOCK, and whether anything was timed."""
    kernel = autotune(blocks(), ["n"], do_bench=(clock := Clock()), name="k", **keywords)(jitted)
    kernel[clock.over(50)](zeros(50), 50)
    return kernel.best_config.kwargs["BLOCK"], bool(clock.timed)


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("STEP = ", "\n\n\nSTEP = ", True),
        ("# where", "# elsewhere\n", True),
        ("Adds a step", "Adds", True),
        ("UNUSED = 1", "UNUSED = 2", True),
        ("constexpr(1)", "constexpr(2)", False),
        ("values + STEP", "values - STEP", False),
        ("x + at, stepped", "at + x, stepped", False),
        ("n, BLOCK:", "n: tl.constexpr, BLOCK:", False),
        ("@triton.jit\ndef kernel", "@triton.jit(do_not_specialize=['n'])\ndef kernel", False),
    ],
)
def test_which_edits_keep_the_decisions(loaded, old, new, is_kept):
    before, after = loaded(SCALED).kernel, loaded(SCALED.replace(old, new)).kernel
    digests = [code_digest(lambda each=each: each[(1,)]()) for each in (before, after)]
    assert launched(before) == (64, True)
    assert launched(after, mode="serve") == (64, False)
    assert launched(after) == (64, not is_kept)
    # A Python kernel that launches it follows the same rule, also once it has run.
    assert (digests[0] == digests[1]) == is_kept
    assert digests[0] == code_digest(lambda each=before: each[(1,)]())


def test_another_triton_or_setting_inherits(loaded, monkeypatch):
    kernel = loaded(SCALED).kernel
    launched(kernel)
    for change in (
        lambda: monkeypatch.setattr(triton, "__version__", "9.9.9"),
        lambda: monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee"),
    ):
        change()
        with pytest.raises(tw.NotTuned, match=r"now Triton 9\.9\.9|now .*TRITON_F32_DEFAULT=ieee"):
            launched(kernel, mode="strict")
        assert launched(kernel, inherit=True) == (64, False)
        assert launched(kernel) == (64, True)


HELPERS = """
@triton.jit
def put(value, place):
    tl.store(place, value)

@triton.jit
def moved(place, by):
    return place + by
"""


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("tl.store(a + tl.load(b), tl.load(c))", "a"),
        ("tl.store(value=tl.load(a), pointer=b)", "b"),
        ("tl.atomic_max(c, 1)", "c"),
        ("p = a + 1\nv = tl.load(p)\np = b + 1\ntl.store(p, v)", "b"),
        ("a = tl.load(a)\ntl.store(b + a, a.to(c.dtype.element_ty))", "b"),
        ("p = a\nif tl.load(c):\n    p = b\ntl.store(p, 1)", "ab"),
        ("p, q = a, b\nfor i in range(2):\n    tl.store(p, 1)\n    p = q", "ab"),
        ("put(tl.load(a), place=moved(b, tl.load(c)))", "b"),
        ("tl.store(tl.where(tl.load(c) > 0, a, b), 1)", "ab"),
        ("p = tl.make_block_ptr(a, (8,), (1,), (0,), (8,), (0,))\np = p.advance((1,))\ntl.store(p, 0)", "a"),
        ("d = tl.make_tensor_descriptor(a, [8], [1], [8])\nd.store([0], b.load([0]))", "a"),
        ("a.atomic_add([0], c.gather(0, 0))", "a"),
        ("for p in (a, b):\n    tl.store(p, 1)", "ab"),
        ("both = [p + 1 for p in (a, c)]\ntl.store(both[0], 1)", "ac"),
        ("tl.inline_asm_elementwise('st', '', [b], tl.int32, False, 1)", "b"),
        ("c(a, tl.load(b))", "a"),
        ("put(*(1, a))", "a"),
        ("tl.load(a + min(1, 2))", ""),
    ],
)
def test_written_arguments(loaded, body, written):
    module = loaded(HELPERS + "@triton.jit\ndef kernel(a, b, c):\n" + textwrap.indent(body, "    "))
    found = accesses_of(module.kernel)
    assert (found.written, found.is_indirect) == (set(written), False)


@pytest.mark.parametrize("cast", ["tl.pointer_type(tl.float32)", "b.dtype"])
def test_a_store_through_a_loaded_address_is_indirect(loaded, cast):
    module = loaded(f"@triton.jit\ndef kernel(a, b):\n    tl.store(tl.load(a).to({cast}), 1.0)")
    assert accesses_of(module.kernel).is_indirect


def test_a_linked_list_is_followed_to_an_end(loaded):
    module = loaded(
        "@triton.jit\ndef kernel(a, n):\n    for _ in range(n):\n"
        "        a = tl.load(a).to(tl.pointer_type(tl.int64))\n        tl.atomic_add(a + 1, 1)"
    )
    assert accesses_of(module.kernel).forged_updates == {frozenset()}


def test_decorating_starts_no_driver_and_touches_no_file(project, home):
    project.write("many.py", HEAD + SCALED)
    ran = project.python("""
        import threading, triton, many
        from tunewell.triton import autotune
        events = []
        watched = ("open", "os.", "subprocess")
        sys.addaudithook(lambda event, _: event.startswith(watched) and events.append(event))
        configs = [triton.Config({"BLOCK": 2**power}) for power in range(8)]
        made = [autotune(configs, ["n"], databases=["shipped.json"])(many.kernel) for _ in range(200)]
        drivers = vars(triton.runtime.driver)
        started = drivers["_active"] if "_active" in drivers else drivers["active"]._obj  # Triton 3.4
        say([events, started, "torch" in sys.modules, threading.active_count()])
    """)
    assert ran["value"] == [[], None, False, 1] and not home.exists()


def test_a_missing_triton_names_the_extra(project):
    ran = project.python("sys.modules['triton'] = None; import tunewell.triton")
    assert "pip install torch triton" in ran.err


def test_an_older_triton_names_the_pytorch_to_upgrade_to(project):
    ran = project.python("import triton; triton.__version__ = '3.3.1'; import tunewell.triton")
    assert "this is 3.3.1. Upgrade to PyTorch 2.8" in ran.err


def test_eight_ranks_tune_once_and_agree(project):
    project.write("library/__init__.py", HEAD + SCALED)
    rank = f"""
        import torch, triton, library
        from tunewell.triton import autotune
        torch.set_num_threads(1)
        configs = [triton.Config({{"BLOCK": size}}) for size in (16, 32, 64)]
        kernel = autotune(configs, ["n"])(library.kernel)
        for rank in range(7):  # Forks, since eight imports of PyTorch take long.
            if not os.fork():
                break
        else:
            rank = 7
        x = torch.zeros(64, device={"cpu" if IS_INTERPRETED else "cuda"!r})
        kernel[lambda meta: (64 // meta["BLOCK"],)](x, 64)
        facts = kernel.best_config.kwargs["BLOCK"], x.sum().item(), tw.stats()["searches"]
        os.write(1, ("%s %s %s" % facts + os.linesep).encode())
        os._exit(0)
    """
    ran = finish(project.start(rank))
    lines = [line.split() for line in ran.out.splitlines()]
    assert len(lines) == 8, ran.err
    assert len({(block, total) for block, total, _ in lines}) == 1 and lines[0][1] == "64.0"
    assert sum(int(searches) for *_, searches in lines) == 1
