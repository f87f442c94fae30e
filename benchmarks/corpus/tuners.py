"""Declares a case to tunewell, or to a peer."""

import contextlib
import io
import re
import tempfile
from typing import NamedTuple

import numpy as np

import tunewell as tw
from corpus import in_c
from corpus.calls import OPENINGS
from corpus.problems import Sample

PLAIN = {"BLOCK": 128, "VARIANT": "plain"}


class Case(NamedTuple):
    backend: str
    sample: Sample
    variant: str
    opening: str
    has_reference: bool

    def __str__(self):
        reference = "a reference" if self.has_reference else "no reference"
        return f"{self.backend} {self.problem.name} {self.variant}, {reference}, after {self.opening}"

    @property
    def problem(self):
        return self.sample.problem

    @property
    def is_bug(self):
        return self.variant in self.sample.bugs.split()

    @property
    def configs(self):
        """The first is the default, which is right and slow."""
        return [PLAIN] + [{"BLOCK": size, "VARIANT": self.variant} for size in OPENINGS[self.opening].blocks]

    @property
    def takes_tensors(self):
        return self.backend == "Triton" or bool(self.problem.dtypes)


class Misranked(Exception):
    """A busy machine made the fast config look slow, so the case showed nothing."""


def as_tensors(problem, arguments):
    import torch

    def convert(name, value):
        tensor = torch.from_numpy(value)
        return tensor.to(getattr(torch, problem.dtypes[name])) if name in problem.dtypes else tensor

    named = zip(problem.names, arguments, strict=True)
    return [convert(name, value) if isinstance(value, np.ndarray) else value for name, value in named]


def as_numpy(value):
    if not hasattr(value, "numpy"):
        return value
    return (value.float() if value.is_floating_point() else value).numpy()


def declaration(case):
    """The keywords that `tw.Kernel` and `autotune` share."""
    problem, keying = case.problem, OPENINGS[case.opening].keying

    def on_tensors(*arguments):
        import torch

        expected = problem.reference(*map(as_numpy, arguments))["y"]
        return {"y": torch.from_numpy(expected).to(arguments[-1].dtype)}

    reference = on_tensors if case.takes_tensors else problem.reference
    return {
        "key": [] if keying == "none" else [problem.key],
        "bucket": {problem.key: tw.pow2} if keying == "bucket" else None,
        "reference": reference if case.has_reference else None,
    }


def variant_macros(sample):
    names = sorted({"plain", *sample.roundings.split(), *re.findall(r"IS\((\w+)\)", sample.code)})
    return f"enum {{ {', '.join(names)} }};\n#define IS(name) (VARIANT == name)\n"


def c_text(sample, result="void", ending="if (IS(plain)) usleep(1000);"):
    function = f"{result} entry({sample.problem.parameters}) {{{sample.code}{ending}\n}}"
    return in_c.PRELUDE + variant_macros(sample) + function


def opencl_text(sample):
    parameters = re.sub(r"((const )?\w+ \*)", r"__global \1", sample.problem.parameters)
    dawdle = "for (volatile int spin = 0; IS(plain) && spin < (i ? 500 : 1000000); spin++);"
    body = f"int i = get_global_id(0);{sample.code}{dawdle}"
    return f"{variant_macros(sample)}__kernel void entry({parameters}) {{ {body} }}"


def blocks_of(sample, values):
    return (sample.grid(values) + values["BLOCK"] - 1) // values["BLOCK"]


class OnKernel:
    """A C, OpenCL or Python case, as a `tw.Kernel`."""

    def __init__(self, case, name):
        sample = case.sample
        if case.backend == "C":
            source = tw.C(c_text(sample), entry="entry")
        elif case.backend == "OpenCL":
            source = tw.OpenCL(
                opencl_text(sample),
                entry="entry",
                # OpenCL has no empty launch.
                grid=lambda values: max(blocks_of(sample, values), 1),
                block=lambda values: values["BLOCK"],
            )
        else:
            source = tw.Python(sample.code)
        self.kernel = tw.Kernel(name, source, space=tw.Space.of(case.configs), **declaration(case))

    def __call__(self, *arguments):
        self.kernel(*arguments)

    def force(self, config, *arguments):
        self.kernel.run(config, *arguments)

    def chosen_variant(self, *arguments):
        decision = self.kernel.resolve(*arguments)
        times = {each.config["VARIANT"]: each.time_ms for each in decision.measurements if each.time_ms}
        plain = times.pop("plain", None)
        if plain and any(time > 0.9 * plain for time in times.values()):
            raise Misranked
        return decision.config["VARIANT"]


class OnTriton:
    """A Triton case under tunewell's decorator, or under Triton's own. The times are dictated."""

    def __init__(self, case, name, is_stock=False):
        import triton

        from tunewell.triton import autotune

        self.sample = case.sample
        configs = [triton.Config(config) for config in case.configs]
        keywords = declaration(case)
        if is_stock:
            tuner = triton.autotune(configs, keywords["key"], restore_value=["y"], do_bench=self.bench)
        else:
            tuner = autotune(configs, name=name, do_bench=self.bench, **keywords)
        self.kernel = tuner(case.sample.code)

    def grid(self, values):
        self.launched = values["VARIANT"]
        return (blocks_of(self.sample, values),)

    def bench(self, launch, quantiles):
        launch()
        return [2.0 if self.launched == "plain" else 1.0] * len(quantiles)

    def __call__(self, *arguments):
        self.kernel[self.grid](*arguments)

    def force(self, config, *arguments):
        self.sample.code[self.grid](*arguments, **config)

    def chosen_variant(self, *arguments):
        self(*arguments)
        return self.launched


def kernel_tuner_accepts(case, arguments):
    """Whether the last config passes Kernel Tuner's check on these arguments, at its default tolerance."""
    import kernel_tuner

    sample, config = case.sample, case.configs[-1]
    answer = case.problem.reference(*arguments)["y"].astype(arguments[-1].dtype)
    if case.backend == "C":
        text, threads = c_text(sample, "float", "return 1;"), 1  # There, a C function returns its own time.
    else:
        text, threads = (
            opencl_text(sample),
            sample.grid(dict(zip(case.problem.names, arguments, strict=True))),
        )
    numbers = {int: np.int32, float: np.float32}
    # It leaves files in the working folder, and prints their names.
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            kernel_tuner.tune_kernel(
                "entry",
                text,
                max(threads, 1),
                [numbers[type(each)](each) if type(each) in numbers else each for each in arguments],
                {name: [value] for name, value in config.items()},
                answer=[None] * (len(arguments) - 1) + [answer],
                block_size_names=["BLOCK"],
                lang=case.backend,
                iterations=1,
                quiet=True,
            )
        except RuntimeError as error:
            if "verification failed" not in str(error):
                raise
            return False
    return True
