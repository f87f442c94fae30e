"""The NVRTC that each PyTorch brings, alone and beside the wheels of the `cuda` extra."""

import os
import sys
import tomllib
from pathlib import Path

import fake_gpu
import pytest
from packaging.requirements import Requirement

from tunewell.core.errors import BuildError, NoCompiler
from tunewell.toolchain.gpu.nvrtc import Nvrtc, find_library
from tunewell.toolchain.gpu.protocol import Unit

NEWEST = find_library()
OF_PYTORCH = ["12.8", "13.0"]
# Each uses its header, and the PTX shows that.
SOURCES = {
    "cuda.h": ("*(int *)y = sizeof(CUtensorMap) * 1000 + CUDA_ERROR_OUT_OF_MEMORY;", "128002"),
    "mma.h": (
        """using namespace nvcuda::wmma;
        fragment<accumulator, 16, 16, 16, float> sums;
        fill_fragment(sums, 1.0f);
        store_matrix_sync(y, sums, 16, mem_row_major);""",
        "wmma.store",
    ),
    "cooperative_groups.h": (
        """namespace cg = cooperative_groups;
        *y = cg::tiled_partition<32>(cg::this_thread_block()).shfl_down(y[1], 1);""",
        "shfl.sync.down",
    ),
}


def wheels_of(release):
    folder = Path(sys.prefix) / f"nvrtc-{release}"
    assert folder.is_dir(), "run the tests with `make test`"
    return folder


def library_of(release):
    return NEWEST if release == "newest" else str(next(wheels_of(release).glob("nvidia/*/lib/libnvrtc.so.*")))


def built(compiler, header, body=""):
    text = f"#include <{header}>\n__global__ void k(float *y) {{ {body} }}"
    return compiler.build(Unit(text, "k", "sm_90"), 120)


@pytest.mark.parametrize("header", SOURCES)
@pytest.mark.parametrize("release", [*OF_PYTORCH, "newest"])
def test_the_usual_headers_build(release, header):
    compiler, (body, expected) = Nvrtc(library_of(release)), SOURCES[header]
    assembly = built(compiler, header, body).assembly
    assert expected in assembly
    assert release == "newest" or (compiler.label == f"NVRTC {release}" and f"release {release}" in assembly)


@pytest.mark.parametrize("release", OF_PYTORCH)
def test_pytorch_s_wheels_are_enough_for_plain_kernels(release, monkeypatch):
    compiler = Nvrtc(library_of(release))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(wheels_of(release))])
        patch.setattr("tunewell.toolchain.gpu.nvrtc._toolkits", list)
        assert compiler.include_folders[0].startswith(str(wheels_of(release).resolve()))
    assert built(compiler, "cuda_bf16.h").image and built(compiler, "cuda.h").image
    with pytest.raises(BuildError, match=r"(?s)crt/mma\.h.*pip install cuda-bindings"):
        built(compiler, "mma.h")


def test_a_toolkit_has_the_headers_that_pytorch_s_wheels_lack(monkeypatch):
    compiler, toolkit = Nvrtc(library_of("13.0")), Path(NEWEST).parents[1]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [])
        patch.setenv("CUDA_HOME", str(toolkit))
        assert compiler.include_folders[1] == str(toolkit / "include")
    assert built(compiler, "cooperative_groups.h").image


def test_a_fault_after_cuda_h_is_the_one_that_is_quoted():
    with pytest.raises(BuildError, match='"nothing" is undefined') as raised:
        built(Nvrtc(NEWEST), "cuda.h", "*y = nothing;")
    assert "host function" not in str(raised.value)


def test_an_nvrtc_without_its_builtins_is_no_fault_of_a_config(tmp_path):
    library = Path(library_of("13.0"))
    (alone := tmp_path / library.name).write_bytes(library.read_bytes())
    with pytest.raises(NoCompiler, match=r"(?s)builtins.*pip install cuda-bindings"):
        built(Nvrtc(str(alone)), "stdint.h")


@pytest.mark.parametrize(("driver", "major"), [("12080", "12"), ("13000", "13"), ("11080", "13")])
def test_of_two_wheels_the_newer_is_taken_if_the_driver_can_load_its_code(project, driver, major):
    code = "from tunewell.toolchain.gpu.nvrtc import find_library as find; "
    code += "sys.path.append(sys.argv[1]); say(find())"
    found = project.python(code, wheels_of("12.8"), FAKE_GPU_DRIVER=driver, **fake_gpu.environment())["value"]
    assert os.path.basename(found) == f"libnvrtc.so.{major}"


def test_pytorch_2_8_and_the_extra_tune_on_an_early_driver_of_cuda_12(project):
    code = """
        sys.path.append(sys.argv[1])
        source = tw.CUDA("__global__ void k(float *y) { *y = 1; }", grid=1, block=1)
        kernel = tw.Kernel("k", source, space=tw.Space({"UNUSED": [0]}), check=False)
        say([kernel.tune(np.ones(1, np.float32)).time_ms > 0, source._find_compiler().label])
    """
    ran = project.python(code, wheels_of("12.8"), FAKE_GPU_DRIVER=12020, **fake_gpu.environment())
    assert ran["value"] == [True, "NVRTC 12.8"]


@pytest.mark.parametrize(
    "installed",
    [
        {"torch": "2.3.1", "triton": "2.3.1", "cuda-bindings": "11.8.6"},
        {"torch": "2.8.0", "triton": "3.4.0"},
        {"torch": "2.10.0", "triton": "3.6.0", "cuda-bindings": "12.9.4"},
        {"torch": "2.11.0+cu130", "nvidia-cuda-nvrtc": "13.0.88", "nvidia-cuda-runtime": "13.0.96"},
    ],
    ids=lambda installed: installed["torch"],
)
def test_no_extra_asks_for_another_version_of_what_pytorch_installed(installed):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    asked = [Requirement(each) for extra in project["optional-dependencies"].values() for each in extra]
    assert installed.keys() <= {each.name for each in asked}
    assert all(installed[each.name] in each.specifier for each in asked if each.name in installed)
