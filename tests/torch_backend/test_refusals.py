"""An index or a value that PyTorch refuses is never given an answer.

PYTEST_DONT_REWRITE, since Dynamo must see a plain `assert`.
"""

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
pytest.importorskip("onnxscript", reason="needs the torch extra")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from hotroute import Error  # noqa: E402
from hotroute.torch import backend, tune  # noqa: E402
from hotroute.torch.runner import TensorRunner  # noqa: E402

M = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
V, IDS, UNIT = M[0].clone(), torch.tensor([3, 0, 1]), torch.tensor([0.3, 0.6])
INDICES = [[0, 2], [3, 0]], [[0, -1], [-4, 1], [0, 4]]
TARGETS = [[0, 2], [-100, 3]], [[0, -1], [0, -96], [0, -104], [0, 4]]
PROBABILITIES = [[0.2, 0.4], [0.0, 1.0]], [[0.2, 1.5], [-0.2, 0.5], [torch.nan, 0.5]]
DIVISORS = [[1, 2], [-3, 4]], [[1, 0]]
POSITIVE = [[1.0, 2.0], [3.0, 4.0]], [[1.0, -2.0]]


def asserted(x):
    assert (x > 0).all(), "x must be positive"
    return x * 2


def asserted_async(x):
    torch._assert_async(x.min().clamp(min=0))
    return x > 2, x[:0] + 1


def asserted_in_a_block(x):
    with torch.autocast("cpu", enabled=False):
        unused, y = x + 1, asserted(x)
    return y + unused[:0].sum()


def written_through_a_view(i):
    positions = torch.arange(3)
    positions[1:] = i
    return functional.embedding(positions, M)


CASES = {
    "embedding": (lambda i: functional.embedding(i, M), *INDICES),
    "embedding of int32": (lambda i: functional.embedding(i.int(), M), *INDICES),
    "shifted positions": (lambda i: functional.embedding(torch.arange(2) * 0 + i, M), *INDICES),
    "written positions": (written_through_a_view, *INDICES),
    "embedding_bag": (lambda i: functional.embedding_bag(i[None], M), *INDICES),
    "offsets": (
        lambda o: functional.embedding_bag(IDS, M, o, mode="sum"),
        [[0, 1, 2], [0, 0, 3]],
        [[1, 1, 2], [0, 1, 4], [0, 1, -1]],
    ),
    "one_hot": (lambda i: functional.one_hot(i, 4), *INDICES),
    "one class": (lambda i: functional.one_hot(i, 1), [[0, 0]], [[0, 1], [-1, 0]]),
    "index_select": (lambda i: M.index_select(-1, i), *INDICES),
    "gather": (lambda i: V.gather(0, i), *INDICES),
    "take_along_dim": (lambda i: V.take_along_dim(i), *INDICES),
    "scatter": (lambda i: V.clone().scatter_(0, i, UNIT), *INDICES),
    "scatter of a number": (lambda i: V.scatter(0, i, 2.0), *INDICES),
    "scatter_add": (lambda i: V.scatter_add(0, i, UNIT), *INDICES),
    "scatter_reduce": (lambda i: V.scatter_reduce(0, i, UNIT, "amax"), *INDICES),
    "index_add": (lambda i: M.index_add(0, i, M[:2]), *INDICES),
    "index_copy": (lambda i: M.index_copy(0, i, M[:2]), *INDICES),
    "max_unpool": (lambda i: functional.max_unpool1d(M[:2, :2], torch.stack([i, IDS[:2]]), 2), *INDICES),
    "multi_margin_loss": (lambda i: functional.multi_margin_loss(M[:2], i), *INDICES),
    "nll_loss": (lambda i: functional.nll_loss(M[:2], i), *TARGETS),
    "cross_entropy": (lambda i: functional.cross_entropy(M[:2], i), *TARGETS),
    "from the end": (lambda i: M[i] + V.take(i)[0] + V.index_fill(0, i, 2), [[0, 2], [-1, -4]], [[0, 4], [0, -5]]),
    "probabilities": (lambda p: functional.binary_cross_entropy(p, UNIT), *PROBABILITIES),
    "their targets": (lambda p: functional.binary_cross_entropy(UNIT, p), *PROBABILITIES),
    "quantile": (lambda q: V.quantile(q), *PROBABILITIES),
    "zero point": (
        lambda z: torch.fake_quantize_per_channel_affine(M[:2], UNIT, z.int(), 0, 0, 255),
        [[0, 2], [255, 7]],
        [[0, -1], [256, 0]],
    ),
    "fill value": (lambda v: IDS.char().masked_fill(IDS > 0, v), [5, -128], [128]),
    "floor division": (lambda i: IDS[:2] // i, *DIVISORS),
    "truncated division": (lambda i: torch.div(IDS[:2], i, rounding_mode="trunc"), *DIVISORS),
    "remainder": (lambda i: 7 % i, *DIVISORS),
    "fmod": (lambda i: IDS[:2].fmod(i), *DIVISORS),
    "assert": (asserted, *POSITIVE),
    "assert before a scalar": (lambda x: asserted(x).sum(), *POSITIVE),
    "assert in a block": (asserted_in_a_block, *POSITIVE),
    "_assert_async": (asserted_async, *POSITIVE),
}


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("name", CASES)
def test_an_engine_refuses_what_pytorch_does(name, device):
    function, taken, refused = CASES[name]
    # A bag's loop has no GPU kernel, and PyTorch 2.11 keeps quantile out of the graph.
    strict = (name, device) not in {("embedding_bag", "sim"), ("offsets", "sim")} and name != "quantile"
    fast = torch.compile(function, backend=backend, options={"device": device, "strict": strict})
    for x in map(torch.tensor, taken):
        assert_close(fast(x), function(x))
    for x in map(torch.tensor, refused):
        with pytest.raises((IndexError, RuntimeError, AssertionError)) as eager:
            function(x)
        with pytest.raises(Error if strict else eager.type):
            fast(x)
    assert_close(fast(x := torch.tensor(taken[0])), function(x))


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_the_indexed_axis_may_be_dynamic(device, builds):
    def function(x, i):
        return x.gather(1, i[None]) + functional.cross_entropy(x, i, reduction="none")

    fast = torch.compile(function, backend=backend, dynamic=True, options={"device": device, "strict": True})
    for classes in (5, 7):
        x = torch.randn(3, classes)
        assert_close(fast(x, IDS), function(x, IDS))
        with pytest.raises(Error):
            fast(x, IDS - 1)
    assert len(builds) == 1


def test_by_default_the_error_is_pytorchs_own(builds, caplog):
    fast = torch.compile(asserted, backend=backend)
    fast(UNIT)
    with pytest.raises(RuntimeError, match="x must be positive"):
        fast(-UNIT)
    assert_close(fast(UNIT), UNIT * 2)
    assert len(builds) == 1 and "left to PyTorch" not in caplog.text


def test_labels_that_end_early_are_pytorchs():
    def loss(labels):
        return functional.multilabel_margin_loss(M[:1, :2], labels)

    fast = torch.compile(loss, backend=backend)
    for labels in torch.tensor([[[0, 1]], [[0, -1]]]):
        assert_close(fast(labels), loss(labels))


class Checked(nn.Module):
    def forward(self, ids, x):
        torch._assert_async((x > 0).all(), "x must be positive")
        torch._check(ids.sum().item() != 5)
        return functional.embedding(ids, M) * x[:, None]


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_tuned_engine_refuses_them_too(device):
    ids = torch.tensor([1, 2])
    engine = tune(Checked(), [(ids, UNIT)], device=device, trials=1).result.engine
    (y,) = engine.run({"input0": ids.numpy(), "input1": UNIT.numpy()}).values()
    assert_close(torch.from_numpy(y), Checked()(ids, UNIT))
    for i, x, cause in [(-ids, UNIT, None), (ids + 1, UNIT, None), (ids, -UNIT, "x must be positive")]:
        with pytest.raises(Error, match=cause):
            engine.run({"input0": i.numpy(), "input1": x.numpy()})


def test_a_model_with_embeddings_still_suits_openvino():
    pytest.importorskip("openvino")
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16))
    fast = torch.compile(model, backend=backend, options={"route": "-provider=openvino", "strict": True})
    assert_close(fast(IDS), model(IDS))
    with pytest.raises(Error):
        fast(IDS - 1)


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.norm = nn.Embedding(9, 16), nn.Embedding(32, 16), nn.LayerNorm(16)
        self.register_buffer("places", torch.arange(32)[None])

    def forward(self, ids):
        length = ids.shape[1]
        return self.norm(
            self.tokens(ids) + self.positions(torch.arange(length) + 2) + self.positions(self.places[:, :length])
        )


def test_checking_the_ids_of_embeddings_takes_no_launch(builds, monkeypatch):
    model, ids = Embedded().eval(), torch.randint(9, (2, 7))
    torch._dynamo.mark_dynamic(ids, 1, min=2, max=30)
    for _ in range(2):
        torch.compiler.reset()
        assert_close(torch.compile(model, backend=backend, options={"device": "sim", "strict": True})(ids), model(ids))
        monkeypatch.setattr("hotroute.torch.export.add_refusals", lambda traced: None)
    assert len(builds[0]["steps"]) == len(builds[1]["steps"])


@pytest.mark.parametrize(("frozen", "capturing"), [(False, False), (True, False), (False, True)])
def test_on_a_gpu_only_a_frozen_or_captured_call_leaves_its_fault_to_the_next(frozen, capturing, monkeypatch):
    """The simulator is taken for a GPU. Like one, it reports a fault only when it is asked."""
    run = TensorRunner._run
    monkeypatch.setattr(TensorRunner, "_run", lambda self, device: run(self, torch.device("cuda")))
    monkeypatch.setattr("hotroute.torch.runner._current_stream", lambda device: (0, capturing))
    options = {"device": "sim", "strict": True, "frozen": frozen}
    fast, good = torch.compile(lambda i: M[i], backend=backend, options=options), torch.tensor([0, 1])
    fast(good)
    if frozen or capturing:
        fast(good + 9)
        with pytest.raises(Error, match="An earlier call"):
            fast(good)
    else:
        with pytest.raises(Error, match=r"^An index is out of range"):
            fast(good + 9)
    assert_close(fast(good), M[good])


@pytest.mark.gpu
def test_a_cuda_call_raises_its_own_fault():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    table, good = M.cuda(), torch.tensor([0, 1], device="cuda")
    options = {"strict": True, "route": "-tactic.budget=0"}
    fast = torch.compile(lambda i: functional.embedding(i, table), backend=backend, options=options)
    for bad in (good + 9, good - 1):
        assert_close(fast(good), table[good])
        with pytest.raises(Error, match=r"^An index is out of range"):
            fast(bad)
