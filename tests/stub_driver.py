"""A stub of Triton's driver, which interprets each launch."""

import types

import triton
from stub_gpu import Interface
from triton.backends.compiler import GPUTarget
from triton_kernels import interpret

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


class Driver:
    def __init__(self, target, *cards):
        self.target, self.gpu, self.launches = target, Interface(*cards), []
        self.cost = lambda named: 0.01 + abs(named.get("BLOCK", 64) - 64) / 1000
        self.is_run, self.shared_memory = True, 16384
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda index: {"max_shared_mem": self.shared_memory},
            load_binary=lambda *binary: (None, 1, 32, 0, 1024),
        )

    def launcher_cls(self, source, metadata):
        function = source.fn

        def launch(*given):
            args = given[-len(function.arg_names) :]
            self.launches.append(named := dict(zip(function.arg_names, args, strict=True)))
            self.gpu.enqueue(self.cost(named))
            if self.is_run:
                interpret(function.fn, args, given[:3])

        return launch

    def get_benchmarker(self):
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self):
        return None

    def clear_cache(self, cache):
        pass

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.gpu.index

    def get_current_stream(self, index):
        return 0

    def get_device_interface(self):
        return self.gpu

    def get_active_torch_device(self):
        return self.gpu.place()
