"""Adopts Triton's kernels once this process imports Triton. Until then it costs next to nothing."""

import sys

TYPE_CHECKING = False  # Importing `typing` would cost every process milliseconds.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def install() -> None:
    if sys.modules.get("triton"):
        _take_over()
    elif _TritonWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _TritonWatcher)


class _TritonWatcher:
    """Finds Triton where the other finders do, and acts once that has been imported."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "triton":
            return None
        finders = sys.meta_path[sys.meta_path.index(_TritonWatcher) + 1 :]
        specs = (each.find_spec(name, None) for each in finders if hasattr(each, "find_spec"))
        if (spec := next(filter(None, specs), None)) and hasattr(loader := spec.loader, "exec_module"):
            execute = loader.exec_module  # type: ignore[union-attr]

            def exec_module(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    _take_over()

            loader.exec_module = exec_module  # type: ignore[method-assign,union-attr]
        return spec


def _take_over() -> None:
    import importlib

    try:
        # By its name, since it belongs to a higher layer.
        importlib.import_module("tunewell.triton.adoption").adopt()
    except Exception as error:
        from tunewell.core.errors import warn_once

        warn_once("adoption", f"This process's Triton kernels are not adopted, and run as they did. {error}")
