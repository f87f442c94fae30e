"""PyTorch's modes, each as a function that runs `twice(x)` under it and says all that the caller can see."""

import contextlib
import warnings

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tunewell as tw


def numbers(n=24):
    return torch.arange(1.0, n + 1)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    """It notes only those that give a tensor, and no views: a first call reads more attributes."""

    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and function.__name__ not in ("detach", "resolve_conj", "resolve_neg"):
            self.seen.append(function.__name__)
        return result


def under(context):
    def run(twice, x):
        with context() as mode:
            y = twice(x)
        return y, getattr(mode, "seen", None)

    return run


def inference(twice, x):
    with torch.inference_mode():
        return twice(x.clone()), None


def after_inference(twice, x):
    with torch.inference_mode():
        x = x.clone()
    return twice(x), None


def checkpointed(twice, x):
    weight = torch.ones_like(x, requires_grad=True)
    y = checkpoint(lambda weight: weight.square() * twice(x), weight, use_reentrant=False)
    return y.detach(), torch.autograd.grad(y.sum(), weight)[0].tolist()


def beside_vmap(twice, x):
    return torch.vmap(lambda scale: scale * twice(x))(torch.ones(2))[1], None


def traced(twice, x):
    made = []
    graph = make_fx(lambda x: made.append(twice(x)) or x)(x).graph
    return made[0], [str(node.target) for node in graph.nodes]


def then_random(twice, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return twice(x), torch.rand(3).tolist()


MODES = {
    "no_grad": under(torch.no_grad),
    "inference": inference,
    "after inference": after_inference,
    "checkpoint": checkpointed,
    "dispatch mode": under(Operators),
    "function mode": under(Functions),
    "default device": under(lambda: torch.device("meta")),
    "beside vmap": beside_vmap,
    "make_fx": traced,
    "random": then_random,
}


def assert_first_is_like_warm(mode, twice):
    """For a search, and then for a check of a new kind of size."""
    for n in 24, 19:
        (first, seen_first), _, (warm, seen_warm) = (MODES[mode](twice, numbers(n)) for _ in range(3))
        assert torch.equal(first, 2 * numbers(n)) and torch.equal(warm, first)
        assert seen_first == seen_warm


@contextlib.contextmanager
def files_that_dynamo_traces():
    """Of the frames that it compiles, and of the functions that it follows calls into."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator

    files, step = set(), Translator.step
    Translator.step = lambda self: files.add(self.f_code.co_filename) or step(self)
    torch.compiler.reset()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dynamo does not know")  # the launcher in C
            yield files
    finally:
        Translator.step = step


def assert_compiles_around(twice, caller):
    with files_that_dynamo_traces() as files:
        model = torch.compile(lambda x: twice(x + 1) - 2, backend="eager")
        for n in 24, 24, 24, 19, 19, 19:
            assert torch.equal(model(numbers(n)), 2 * numbers(n))
    assert caller in files
    assert not [each for each in files if each.startswith(tw.__path__[0]) or each == "<string>"]
