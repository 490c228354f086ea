"""A plugin execution provider for ONNX Runtime 1.24 and later. docs/reference/onnxruntime.md describes it."""

from hotroute.core.errors import Error
from hotroute.ep.context import GPU_PROVIDER_NAME, PROVIDER_NAME, save_context_model
from hotroute.runtime.native.library import PROVIDER

__all__ = ["get_ep_name", "get_library_path", "save_context_model"]

LIBRARY = PROVIDER.path


def get_library_path() -> str:
    """The library to give to `onnxruntime.register_execution_provider_library`."""
    if not LIBRARY.is_file():
        raise Error(
            f"{LIBRARY} was not built when hotroute was installed. It needs Linux and a C compiler; "
            "install gcc or clang, then run `python -m hotroute.ep`"
        )
    return str(LIBRARY)


def get_ep_name(gpu_memory: bool = False) -> str:
    """An `ep_name` in `onnxruntime.get_ep_devices()`.

    By default it names one device, whose tensors are in host memory. With `gpu_memory` it names one for each GPU, in
    CUDA's order, whose tensors stay on that GPU.
    """
    return GPU_PROVIDER_NAME if gpu_memory else PROVIDER_NAME
