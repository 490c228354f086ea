"""Small models that between them use all that the flat form can hold."""

from functools import cache

import numpy as np

import hotroute
from tests.compiler.models import Case, dense, normal

BRANCHES = Case(
    """(float[n, 64] x) => (float[n, 32] y, float[n] z) {
        a0 = MatMul(x, u)  a1 = Add(a0, bias)  a = Relu(a1)  b = Tanh(x)  c = MatMul(b, v)
        y = Add(a, c)  s = Softmax(x)  z = ReduceMax<keepdims=0>(s, last) }""",
    {"u": dense(64, 32), "v": dense(64, 32), "bias": normal(32), "last": np.array([-1])},
    [{"x": normal(n, 64)} for n in (5, 17, 1, 0)],
    {"x": ((0, 64), (64, 64), (70, 64))},
)
LOOKUP = Case(
    "(int64[3] ids, float[3, 8] x) => (float[3, 8] y) { rows = Gather(table, ids)  y = Add(rows, x) }",
    {"table": normal(10, 8)},
    [{"ids": np.array([1, 9, -2]), "x": normal(3, 8)}],
)
RESIZING = Case(
    """(float[1, 1, 6, 6] x, float[4] scales, int64[1] end) => (float[1, 1, h, w] y, float[1, 1, 6, k] z) {
        y = Resize<mode="linear">(x, "", scales)  z = Slice(x, zero, end, last) }""",
    {"zero": np.array([0]), "last": np.array([-1])},
    [
        {"x": normal(1, 1, 6, 6), "scales": np.float32([1, 1, h, w]), "end": np.array([end])}
        for h, w, end in ((0.5, 0.7, -3), (2.5, 2, 5), (1.17, 1.5, -1), (5 / 6, 7 / 6, 2))
    ],
)
SUMMING = Case(
    "(float[4] x, float[4] total) => (float[4] y, float[4] next) { next = Add(total, x)  y = Mul(total, x) }",
    {},
    [{"x": normal(4)} for _ in range(5)],
)
ROUTES = {
    "kernels": "-matmul.cublaslt=off -matmul.tma=on -launch.streams=2",
    "library": "-matmul.cublaslt=on -launch.streams=2",
}


@cache
def built(case, route="", **options):
    if case is RESIZING:
        options["inputs"] = case.feeds[:2]
    if case is SUMMING:
        options["state"] = {"total": "next"}
    return hotroute.build(case.model, "cuda", route=route, profile=case.profile, strict=True, **options)


def saved(engine, folder):
    engine.save(path := folder / "model.plan", source=False)
    return path
