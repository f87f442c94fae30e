"""A model that holds a Triton kernel is copied, pickled and saved, cold and warm."""

import copy
import io
import pickle

import pytest
import torch
import triton
from triton_kernels import blocks, increment, over

import tunewell as tw
from tunewell.triton import autotune

plain = autotune(blocks(), ["n"], name="plain")(increment)
above = triton.heuristics({"n": lambda named: len(named["x"])})(
    autotune(blocks(), ["n"], name="above")(increment)
)
below = autotune(blocks(), [], name="below")(
    triton.heuristics({"n": lambda named: len(named["x"])})(increment)
)


class Model(torch.nn.Module):
    shared = autotune(blocks(), ["n"], name="shared")(increment)

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x):
        self.kernel[over(len(x))](x, **{} if self.kernel in (above, below) else {"n": len(x)})
        return x


def saved(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved


@pytest.mark.parametrize("kernel", [plain, above, above.fn, below, Model.shared])
def test_a_kernel_with_a_place_in_a_module_stays_itself(kernel):
    for _ in "cold", "warm":
        for copied in COPIES:
            assert copied(Model(kernel)).kernel is kernel
        assert Model(kernel)(torch.zeros(40)).eq(1).all()


def test_a_kernel_that_a_model_decorates_is_decorated_again(spent):
    model = Model(autotune(blocks(), ["n"], name="own", bucket={"n": tw.pow2})(increment))
    model.kernel.configs = blocks(16, 32)
    for _ in "cold", "warm":
        for copied in COPIES:
            assert (twin := copied(model))(torch.zeros(40)).eq(1).all()
            assert twin.kernel.configs == blocks(16, 32) and twin.kernel.fn is increment
    assert spent("trials") == 2  # They share their decisions.
    model.kernel.cache[50, "torch.float32"] = pinned = triton.Config({"BLOCK": 8})
    (twin := saved(model))(torch.zeros(50))
    assert twin.kernel.best_config == pinned


def test_a_shallow_copy_can_be_given_other_configs():
    (twin := copy.copy(plain)).configs = blocks(8)
    assert Model(twin)(torch.zeros(40)).eq(1).all() and plain.configs == blocks()


def test_a_kernel_with_no_place_at_all_names_the_remedy():
    with pytest.raises(tw.Error, match="Keep it, or the kernel that it decorates, in a global"):
        pickle.dumps(autotune(blocks(), ["n"])(triton.jit(increment.fn)))


def test_other_heuristics_are_copied_as_ever():
    theirs = triton.heuristics({"n": len})(increment)
    assert (twin := copy.copy(theirs)) is not theirs and vars(twin) == vars(theirs)


def test_another_process_loads_the_model(project):
    project.write(
        "layers.py",
        """
        import triton, triton.language as tl
        from tunewell.triton import autotune

        @triton.heuristics({"VALUE": lambda named: 7})
        @autotune([triton.Config({"BLOCK": 4})], [])
        @triton.jit
        def fill(x, VALUE: tl.constexpr, BLOCK: tl.constexpr):
            tl.store(x + tl.arange(0, BLOCK), VALUE)
        """,
    )
    assert (
        project.python("import layers, pickle; open('m', 'wb').write(pickle.dumps(layers.fill))").status == 0
    )
    code = "import pickle, torch; pickle.load(open('m', 'rb'))[(1,)](x := torch.zeros(4)); say(x.tolist())"
    assert project.python(code)["value"] == [7] * 4
