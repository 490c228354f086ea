"""A tuned engine is one export. At each size it gives the module's results, or raises."""

import itertools
from tempfile import TemporaryDirectory

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
pytest.importorskip("onnxscript", reason="needs the torch extra")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import hotroute  # noqa: E402
from hotroute.torch import tune  # noqa: E402

both_devices = pytest.mark.parametrize("device", ["cpu", "sim"])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def answered(module, samples, shapes, device, cause=""):
    """The shapes that the saved plan answers. Each answer is checked."""
    shapes, inputs = list(shapes), [torch.randn(shape) for shape in samples]
    axes = list(zip(*shapes, strict=True))
    profile = {"input0": (list(map(min, axes)), samples[0], list(map(max, axes)))}
    tuned = tune(module.eval(), inputs, device=device, trials=1, profile=profile, strict=True)
    with TemporaryDirectory() as folder:
        tuned.result.engine.save(f"{folder}/m.plan")
        engine, taken = hotroute.load(f"{folder}/m.plan", device), []
    for x in map(torch.randn, shapes):
        try:
            (y,) = engine.run({"input0": x.numpy()}).values()
        except hotroute.Error as refusal:
            assert cause in str(refusal)
        else:
            assert_close(torch.from_numpy(y), module(x), msg=f"wrong at {x.shape}")
            taken.append(tuple(x.shape))
    return taken


@both_devices
def test_an_input_that_is_returned(device):
    module, x, y = Function(lambda x, y: (y, x + y, x, y)), torch.randn(2, 3), torch.randn(2, 3)
    engine = tune(module.eval(), [(x, y)], device=device, trials=1).result.engine
    found = engine.run({"input0": x.numpy(), "input1": y.numpy()})
    assert_close([torch.from_numpy(each) for each in found.values()], [y, x + y, x, y])


@both_devices
def test_an_adaptive_pool(device):
    samples, shapes = [(1, 2, n, n) for n in (10, 13)], [(1, 2, n, n) for n in range(1, 20)]
    assert set(answered(nn.AdaptiveAvgPool2d(3), samples, shapes, device)) >= {*samples, (1, 2, 16, 16)}


@both_devices
@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x / x.shape[0] if x.shape[0] > 16 else x + 1, range(1, 17)),
        (lambda x: x * 2 if x.shape[0] == 1 else x + 1, range(2, 21)),
        (lambda x: x * 2 if x.shape[0] % 2 else x + 1, range(2, 21, 2)),
        (lambda x: x[1:].relu().flatten() * (3 if x.shape[0] == 2 else 1), {*range(1, 21)} - {2}),
    ],
)
def test_a_branch_on_a_size(function, sizes, device):
    shapes = [(n, 4) for n in range(1, 21)]
    taken = answered(Function(function), [(4, 4), (8, 4)], shapes, device, "input0.shape[0]")
    assert set(taken) == {(n, 4) for n in sizes}


def test_a_branch_that_only_a_size_of_one_reaches():
    module = Function(lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] > 16 else x + 1)
    shapes = list(itertools.product([1, 3], [1, 16, 17]))
    assert set(answered(module, [(2, 4), (3, 5)], shapes, "cpu")) == set(shapes) - {(1, 17)}


def test_a_branch_that_recurs_at_every_sixteenth_size():
    module = Function(lambda x: x * 2 if x.shape[0] - x.shape[0] // 16 * 16 == 5 else x + 1)
    assert answered(module, [(4, 4), (8, 4)], [(n, 4) for n in (4, 5, 21, 100, 101)], "cpu") == [(4, 4), (100, 4)]


@both_devices
def test_the_sizes_at_which_only_a_layout_changes_are_all_taken(device):
    linear, mask = nn.Linear(8, 8).requires_grad_(False), torch.ones(12, 12).tril()

    def attend(x):
        scores = (linear(x) @ x.transpose(1, 2)).masked_fill(mask[: x.shape[1], : x.shape[1]] == 0, -9)
        return functional.max_pool2d((scores.softmax(-1) @ x)[:, None], 3, 2, 1).transpose(2, 3).contiguous()

    shapes = list(itertools.product([1, 3], [1, 2, 3, 12], [8]))
    assert answered(Function(attend), [(2, 5, 8), (3, 7, 8)], shapes, device) == shapes


def test_a_model_that_the_cpu_cannot_run_keeps_its_batch_of_one():
    linear = nn.Linear(16, 16).requires_grad_(False).bfloat16()
    module = Function(lambda x: linear(x.bfloat16()).float() if x.shape[0] != 2 else x)
    samples = [torch.randn(4, 16), torch.randn(8, 16)]
    engine = tune(module, samples, device="sim", trials=1).result.engine
    (y,) = engine.run({"input0": samples[0][:1].numpy()}).values()
    assert_close(torch.from_numpy(y).bfloat16(), module(samples[0][:1]).bfloat16())
    with pytest.raises(hotroute.Error, match="exported for"):
        engine.run({"input0": samples[0][:2].numpy()})


def test_a_guard_takes_no_launch():
    linear, samples = nn.Linear(16, 16).requires_grad_(False), [torch.randn(4, 16), torch.randn(8, 16)]
    settings = {"device": "sim", "trials": 1, "profile": {"input0": [(1, 16), (4, 16), (32, 16)]}}
    plain, guarded = linear, Function(lambda x: x if x.shape[0] > 16 else linear(x))
    steps = [len(tune(module, samples, **settings).result.engine.describe()["steps"]) for module in (plain, guarded)]
    assert steps == [1, 1]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * 2 if x.shape[0] > 6 else x + 1, r"input0.shape\[0\] <= 6.*sample 1"),
        (lambda x: x * 2 if x.shape[0] & 16 else x + 1, r"input0.shape\[0\].*no ONNX form"),
    ],
)
def test_what_no_one_model_can_hold_is_refused(function, cause):
    with pytest.raises(hotroute.Error, match=f"Cannot tune Function.*{cause}"):
        tune(Function(function), [torch.randn(4, 4), torch.randn(8, 4)], trials=1)
