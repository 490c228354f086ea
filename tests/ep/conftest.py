import onnxruntime
import pytest

import hotroute
from hotroute import ep
from hotroute.runtime.native.library import PROVIDER
from tests.ep.sessions import GPU_MEMORY


@pytest.fixture(scope="session", autouse=True)
def registered():
    """Builds the library, if no installation has or its sources have changed since, and registers it."""
    if PROVIDER.is_stale():
        PROVIDER.compile(hotroute.__version__)
    onnxruntime.register_execution_provider_library("hotroute", ep.get_library_path())


@pytest.fixture(params=["sim", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", GPU_MEMORY))])
def gpu_like(request):
    """Each way to run kernels."""
    return request.param


@pytest.fixture(params=["cpu", "sim", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", GPU_MEMORY))])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
