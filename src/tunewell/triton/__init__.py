"""`triton.autotune`, with tunewell behind it: `from tunewell.triton import autotune`, or `adopt()`."""

try:
    import triton as _triton
except ImportError as _error:
    from tunewell.core.errors import MissingExtra

    raise MissingExtra("tunewell.triton", "Triton", "triton") from _error

if tuple(map(int, _triton.__version__.split(".")[:2])) < (3, 4):
    from tunewell.core.errors import Error

    raise Error(
        f"tunewell.triton needs Triton 3.4 or later, and this is {_triton.__version__}. Upgrade to PyTorch "
        "2.8 or later, which brings it."
    )

from tunewell.triton.adoption import adopt
from tunewell.triton.autotuner import autotune
from tunewell.triton.torch_compile import narrow_configs

__all__ = ["adopt", "autotune", "narrow_configs"]
