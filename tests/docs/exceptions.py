"""The examples that do not run just as they are written. Each is known by a piece of its text."""

from tests.docs.pages import Example

NOT_RUN = {
    "pip install": "installs packages",
    "python scripts/run.py demo": "installs packages and downloads a model",
    "python scripts/run.py test": "installs packages, and is this suite",
    "python -m tests.fuzz": "takes long; tests/fuzz runs fewer cases",
    "python -m tests.optional.node_cases": "takes long; tests/compiler runs some of the cases",
    "pytest tests/optional/exports.py": "needs PyTorch and downloads models",
    "tests.optional.carried": "compiles hundreds of kernels, and runs them on a GPU",
    "tests.optional.large_graphs": "needs a GPU",
    "compute-sanitizer --tool memcheck python -m pytest": "needs a GPU",
    "python -m benchmarks.run": "needs a GPU and PyTorch",
    "python -m benchmarks.versions": "needs a GPU, and the benchmark's exports",
    "python -m benchmarks.tuned": "needs a GPU, and the benchmark's exports",
    "python -m benchmarks.trained": "needs a GPU and PyTorch, and downloads four models",
    "python -m benchmarks.dynamic": "needs a GPU and PyTorch",
    "python -m benchmarks.decoding": "times kernels on a GPU",
    "python -m benchmarks.depth": "is a measurement, with six cold builds",
    "onnxruntime_genai.models.builder": "needs PyTorch and downloads a model",
    "examples/generate.py": "needs that export; tests/runtime/test_generation.py runs its loop",
    "tritonserver --model": "is the server; tests/serving/real_server.py starts it",
    "dask scheduler": "listens on another machine's address",
    "dask worker": "needs that scheduler",
    "--cluster tcp://": "needs that scheduler; tests/tuning/engine/test_cluster.py starts a local one",
    "bench model.plan --profile": "times launches on a GPU",
    "row_sums.cu": "times a kernel on a GPU",
    "blur.cu": "times a program on a GPU",
    "session.io_binding()": "needs tensors on a GPU",
    "torch.compile(": "needs PyTorch, which only tests/torch_backend may import",
    "torch._dynamo": "needs PyTorch",
    "hotroute.torch.tune(": "needs PyTorch",
    "cc examples/ep/host.c": "needs ONNX Runtime's headers; tests/ep/test_c_host.py builds and runs it",
    "c++ examples/native": "needs CUDA's runtime; tests/runtime/native/test_cpp.py builds and runs it",
    "./infer lean.plan": "is that C++ program",
    "LIBRARY=$(": "belongs to that C program",
    './host "$LIBRARY"': "is that C program",
    "onnxruntime_perf_test": "is not in ONNX Runtime's wheels",
    "AppendHotroute": "is C#",
    "[project.entry-points": "is a part of another package's pyproject.toml",
}

ON_SIM = (
    "hotroute build model.onnx --precision fp16 --route",
    "hotroute tune model.onnx --precision fp16",
    "hotroute check model.plan",
    "weight_budget=",
    "--tuneBuildRoutes",
    'precision="fp16"',
    "volumes.onnx",
    "scaled_sum.onnx",
)
"""These are about the GPU engine, so the simulator takes the GPU's place. All others get the CPU from `auto`."""

COMPILED = ("--no-source",)
"""These need real kernels, so they are built for a GPU that is absent."""

NEEDS_NVCC = ("relax.cu",)
"""These are run only where it is installed."""


def among(pieces, example: Example) -> bool:
    return any(piece in example.text for piece in pieces)
