"""The backend against PyTorch's eager results."""

import ctypes
import gc
import os
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
pytest.importorskip("onnxscript", reason="needs the torch extra")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from hotroute import Error  # noqa: E402
from hotroute.torch import backend, tune  # noqa: E402
from hotroute.torch.runner import TensorRunner  # noqa: E402
from hotroute.torch.weights import stamps  # noqa: E402

ROOT = Path(__file__).parents[2]


def compiled(model, dynamic=None, strict=True, **options):
    return torch.compile(model, backend=backend, dynamic=dynamic, options={"strict": strict, **options})


def test_parameters_and_buffers_are_constants_and_outputs_are_fresh(builds):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    fast, inputs = compiled(model), torch.randn(3, 2, 3, 6, 6)
    outputs = [fast(x) for x in inputs]
    assert_close(outputs, [model(x) for x in inputs])
    assert [len(engine["inputs"]) for engine in builds] == [1]


def test_a_write_by_an_address_taken_earlier_is_seen(builds):
    model, x = nn.Sequential(nn.Linear(8, 4)), torch.randn(2, 8)
    fast, last = compiled(model), ctypes.c_float.from_address(model[0].weight.data_ptr() + 31 * 4)
    for value in (5, 5, 7):
        last.value = value
        assert_close(fast(x), model(x))
    assert len(builds) == 2


def test_frozen_weights_are_read_once(monkeypatch):
    model, x = nn.Sequential(nn.Linear(8, 4)), torch.randn(2, 8)
    fast = compiled(model, frozen=True)
    fast(x)
    monkeypatch.setattr("hotroute.torch.compiled.stamps", None)
    assert_close(fast(x), model(x))


def check_the_gpus_hash(device):
    from hotroute.torch.gpu_digests import digests

    memory = torch.randint(0, 256, [70_000], dtype=torch.uint8, device=device)
    bounds = [(0, 70_000), (3, 65_600), (5, 9), (16, 48), (7, 7)]
    spans = tuple((memory.data_ptr() + start, end - start) for start, end in bounds)
    for place in (0, 2, 3, 8, 9, 15, 16, 47, 48, 65_551, 65_552, 65_599, 65_600, 69_999):
        before = digests(memory.device, spans)
        memory[place] ^= 128
        changed = [a != b for a, b in zip(before, digests(memory.device, spans), strict=True)]
        assert changed == [start <= place < end for start, end in bounds], place
    before = digests(memory.device, spans)
    memory[16:48] = memory[16:48].roll(8)
    assert digests(memory.device, spans)[3] != before[3]


def test_the_gpus_hash_covers_each_byte_of_a_span_and_no_other():
    pytest.importorskip("triton")
    code = "from tests.torch_backend.test_backend import check_the_gpus_hash as check; check('cpu')"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_every_way_to_write_a_weight_changes_its_stamp():
    layer, other = nn.Linear(4, 4), nn.Linear(4, 4)
    stamps([other.weight])
    address, seen = layer.weight.data_ptr(), stamps([layer.weight])
    layer(torch.ones(4)), layer.weight.data_ptr(), layer.state_dict()
    assert stamps([layer.weight]) == seen and layer.weight.data_ptr() == address
    for write in (
        lambda w: w.mul_(2),
        lambda w: w.data[1].add_(1),
        lambda w: w.detach().numpy().fill(3),
        lambda w: layer.load_state_dict(nn.Linear(4, 4).state_dict()),
        lambda w: setattr(w, "data", other.weight.data),
    ):
        assert stamps([layer.weight])[0] == seen[-1]
        write(layer.weight)
        seen += stamps([layer.weight])
        assert seen[-1] not in seen[:-1]
    with torch.inference_mode():
        frozen = torch.ones(4)
        before = stamps([frozen])
        assert stamps([frozen.add_(1)]) != before


def test_changed_weights_and_other_instances_are_never_stale(builds):
    first, second, x = nn.Sequential(nn.Linear(8, 4)), nn.Sequential(nn.Linear(8, 4)), torch.randn(2, 8)
    for _ in range(2):
        for model in (first, second):
            assert_close(compiled(model)(x), model(x))
    assert len(builds) == 2
    for _ in range(4):
        first[0].weight.data.mul_(2)
        assert_close(compiled(first)(x), first(x))
    assert [len(engine["inputs"]) for engine in builds[2:]] == [1, 2]  # A weight that keeps changing becomes an input.


def test_a_new_view_of_a_weights_memory_is_never_stale(builds, caplog):
    model, x = nn.Sequential(nn.Linear(4, 4, bias=False)), torch.randn(4)
    fast, weight = compiled(model, strict=False, device="sim"), model[0].weight
    for view in (weight.data, weight.data, weight.data.t()):
        weight.data = view
        assert_close(fast(x), model(x))
    assert len(builds) == 2 and "left to PyTorch" not in caplog.text
    weight.data = weight.data[:3]
    assert_close(fast(x), model(x))


def test_the_two_zeros_are_different_numbers():
    fast, x = compiled(lambda x, divisor: x / divisor), torch.ones(2)
    for divisor in (2.0, 0.0, -0.0):
        assert_close(fast(x, divisor), x / divisor)


def test_a_weight_in_a_numpy_array_is_built_in_and_watched(builds):
    model, x, values = nn.Sequential(nn.Linear(8, 4)), torch.randn(2, 8), np.ones((4, 8), np.float32)
    model[0].weight = nn.Parameter(torch.from_numpy(values))
    for _ in range(2):
        values *= 2
        assert_close(compiled(model)(x), model(x))
    assert [len(engine["inputs"]) for engine in builds] == [1, 1]


def test_an_engine_goes_with_its_weights():
    model, x = nn.Sequential(nn.Linear(8, 4)), torch.randn(2, 8)
    gc.collect()
    before = weakref.WeakSet(o for o in gc.get_objects() if type(o) is TensorRunner)
    compiled(model)(x)
    (runner,) = (weakref.ref(o) for o in gc.get_objects() if type(o) is TensorRunner and o not in before)
    del model
    gc.collect(), gc.collect()
    assert runner() is None


@pytest.mark.parametrize(("device", "engines"), [("cpu", 1), ("sim", 2)])
def test_dynamic_shapes(builds, device, engines):
    def function(x, y):
        return torch.cat([x, y]).reshape(-1, 2) * 2, x.shape[0] * 3

    fast = compiled(function, dynamic=True, device=device)
    for rows in (3, 2, 8, 11, 5):
        x, y = torch.randn(rows, 6), torch.randn(4, 6)
        assert_close(fast(x, y), function(x, y))
    assert len(builds) == engines


def test_graph_breaks_strides_and_python_numbers(builds):
    def function(x, scale, count):
        y = (x + 1).t()
        torch._dynamo.graph_break()
        return y.t().view(-1)[:count] * scale

    fast, x = compiled(function), torch.randn(4, 3).t().contiguous()
    for scale, count in [(2.0, 3), (0.5, 5), (0.25, 7), (0.5, 5)]:
        assert_close(fast(x, scale, count), function(x, scale, count))
    assert len(builds) == 4


def test_types_and_strided_inputs():
    def function(half, brain, ids, scalar):
        return half * 2, -brain, ids > 1, ids.float() + scalar

    inputs = torch.randn(3, 4).half().t(), torch.randn(5).bfloat16(), torch.arange(6)[::2], torch.tensor(0.5)
    assert_close(compiled(function, device="sim")(*inputs), function(*inputs))


def test_gradients_are_left_to_pytorch_or_refused(builds, caplog):
    model, x = nn.Sequential(nn.Linear(3, 1)), torch.randn(2, 3)
    with torch.enable_grad():
        compiled(model, strict=False)(x).sum().backward()
        with pytest.raises(Exception, match="needs gradients"):
            compiled(model)(x)
    assert_close(model[0].weight.grad, x.sum(0, keepdim=True))
    assert not builds and "needs gradients" in caplog.text


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.add_(1) * 2, "in place"),
        (lambda x: (x[1:], x + 1), "shares memory"),
        (lambda x: x + torch.rand(3, 3), "random"),
        (lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5) + 1, "random"),
        (lambda x: nn.functional.instance_norm(x[None] + 1, x[0], x[1]) + 1, "in place"),
        (lambda x: (x.t() + x[0]).as_strided((2,), (2,)) + 1, "as_strided"),
        (lambda x: nn.functional.avg_pool2d(x[None], 2, divisor_override=3), "divisor_override"),
        (lambda x: nn.functional.cross_entropy(x, x.argmax(1), label_smoothing=0.2), "label_smoothing"),
        (lambda x: nn.functional.interpolate(x[None, None], None, 0.8, "bilinear", antialias=True), "scale_factors"),
        (lambda x: x.scatter_reduce(0, x.long(), x + 1, "mean"), "takes the mean"),
        (lambda x: (x * 1e20).logdet(), "overflows"),
        (lambda x: x.double().clamp(0.1), "from float64 to float32"),
        (lambda x: x.half() * 60000 / 1e5, "to float16 before"),
        (lambda x: torch.linalg.eigvalsh(x), "cannot export"),
    ],
)
def test_what_an_engine_cannot_do_is_left_to_pytorch(function, reason, builds, caplog):
    ours, theirs = torch.eye(3), torch.eye(3)
    fast = compiled(function, strict=False)
    fast(ours.clone())
    torch.manual_seed(1)
    result = fast(ours)
    torch.manual_seed(1)
    assert_close((result, ours), (function(theirs), theirs))
    assert not builds and caplog.text.count(reason) == 1


def test_an_export_that_suits_only_some_sizes_is_not_used_for_others(builds):
    def pooled(x):
        return nn.functional.adaptive_avg_pool1d(x, 3) + 1

    fast = compiled(pooled, dynamic=True)
    for x in (torch.randn(4, 6), torch.randn(4, 7), torch.randn(5, 6), torch.randn(4, 9)):
        assert_close(fast(x), pooled(x))
    assert len(builds) == 3


def test_inputs_and_results_can_still_be_resized():
    x, fast = torch.ones(3), compiled(lambda x: x * 2)
    assert_close(fast(x).resize_(100)[:3], x.resize_(100)[:3] * 2)


@pytest.mark.parametrize(
    ("device", "settings"),
    [("sim", {"precision": "fp16", "trials": 1}), ("cpu", {"space": "-precision=int8 -ranges=static"})],
)
def test_a_route_that_rests_on_the_samples_is_not_built_without_them(device, settings, builds, caplog):
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)).eval()
    model[0].weight.mul_(1e3), model[2].weight.div_(1e3)
    samples = [1e3 * torch.randn(4, 16)] * 2
    fast, _ = tune(model, samples, device=device, threshold=0.01, **settings)
    assert_close(fast(samples[0]) / 1e3, model(samples[0]) / 1e3)
    assert len(builds) == 1 and "takes the default route" in caplog.text


def test_a_failed_run_ends_the_engine_only_if_pytorch_takes_the_inputs(builds, caplog):
    table, ids = torch.randn(4, 3), torch.tensor([1, 3])
    fast = compiled(lambda ids: nn.functional.embedding(ids, table), strict=False)
    with pytest.raises(IndexError):
        fast(ids + 1)
    assert_close(fast(ids), table[ids])
    assert len(builds) == 1 and "left to PyTorch" not in caplog.text

    def scattered(x):  # PyTorch lets the source be larger than the index, and ONNX does not.
        return x.scatter_reduce(1, x.argmax(1, True), x * 2, "sum")

    fast = compiled(scattered, strict=False)
    assert_close([fast(table), fast(table)], [scattered(table)] * 2)
    assert len(builds) == 2 and caplog.text.count("left to PyTorch") == 1


def test_an_engine_whose_first_results_are_wrong_is_not_used(monkeypatch, caplog):
    from hotroute.torch.translations import elementwise

    monkeypatch.setitem(elementwise.TABLE, torch.ops.aten.sin.default, lambda x: elementwise.op.Cos(x))
    fast, x = compiled(lambda x: x.sin(), strict=False), torch.randn(8)
    assert_close([fast(x), fast(-x)], [x.sin(), -x.sin()])
    assert caplog.text.count("does not give PyTorch's results") == 1


def test_strict_refuses_at_the_call():
    with pytest.raises(Error, match="in place"):
        compiled(lambda x: x.add_(1) * 2)(torch.ones(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "fp16"}, "no option 'precison'"),
        ({"route": "-nothing=1"}, "Unknown knob"),
        ({"precision": "fp16"}, "not a value of -precision"),
        ({"device": "cuda"}, "does not suit tensors on cpu"),
    ],
)
def test_bad_options_are_errors_even_when_not_strict(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, strict=False, **options)(torch.ones(2))


def test_tune_checks_against_pytorch_and_compiles_with_the_winner(builds):
    model, samples = nn.Sequential(nn.Linear(16, 8), nn.GELU()).eval(), [torch.randn(1, 16), torch.randn(4, 16)]
    fast, result = tune(model, samples, space="-threads=1", search="full")
    assert_close(fast(samples[1]), model(samples[1]))
    assert [engine["route"] for engine in builds] == [result.route]
    x = torch.randn(3, 16)
    assert_close(torch.from_numpy(*result.engine.run({"input0": x.numpy()}).values()), model(x))
    with pytest.raises(Error, match="a list of samples"):
        tune(model, x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example(device, builds, monkeypatch, capsys):
    if torch.cuda.is_available() != (device == "cuda"):
        pytest.skip(f"the example does not choose {device} on this machine")
    monkeypatch.setattr(sys, "argv", ["compile.py", "-tactic.budget=0" if device == "cuda" else ""])
    runpy.run_path(str(ROOT / "examples/torch/compile.py"), run_name="__main__")
    assert capsys.readouterr().out.count("as PyTorch computes them") == 3
    assert [engine["device"] for engine in builds] == [device]


@pytest.mark.gpu
def test_cuda_runs_follow_the_current_stream_and_the_weights(builds):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    model, stream = nn.Sequential(nn.Linear(64, 32)).cuda(), torch.cuda.Stream()
    fast, x = compiled(model, route="-tactic.budget=0"), torch.zeros(4, 64, device="cuda")
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        outputs = []
        for _ in range(4):
            torch.cuda._sleep(20_000_000)  # A run on any other stream would overtake the addition.
            outputs.append(fast(x.add_(1)))
        assert_close(outputs, [model(torch.full_like(x, value)) for value in (1, 2, 3, 4)])
        model[0].weight.data.neg_()
        assert_close(fast(x), model(x))
    assert [len(engine["inputs"]) for engine in builds] == [1, 1]


def replay_graphs_around_a_write():
    torch.set_grad_enabled(False)
    model, x = nn.Sequential(nn.Linear(64, 32)).cuda(), torch.randn(4, 64, device="cuda")
    fast, update, inference = compiled(model, route="-tactic.budget=0"), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(update):
        model[0].weight[3, 5] += 1
    fast(x)
    update.replay()
    assert_close(fast(x), model(x))
    with torch.cuda.graph(inference):
        y = fast(x)
    x.normal_()
    inference.replay()
    assert_close(y, model(x))
    print("right so far", flush=True)
    update.replay()
    inference.replay()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_cuda_graphs_that_write_weights_or_hold_the_model_are_never_stale():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    check_the_gpus_hash("cuda")
    code = "from tests.torch_backend.test_backend import replay_graphs_around_a_write as run; run()"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "right so far" in result.stdout and "device-side assert" in result.stderr, result.stderr
