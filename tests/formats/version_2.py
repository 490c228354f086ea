"""`python -m tests.formats.version_2` writes the plans in v2, with no GPU. Never run it once they are released."""

from pathlib import Path

import numpy as np

import hotroute
from tests.compiler.models import Case

FOLDER = Path(__file__).with_name("v2")
_RANDOM = np.random.default_rng(2)


def _normal(*shape):
    return (_RANDOM.standard_normal(shape) / 8).astype(np.float32)


LOOKUP = Case(
    "(int64[n] ids) => (float[n, 64] y) { rows = Gather(table, ids)  t = Tanh(rows)  y = MatMul(t, u) }",
    {"table": _normal(10, 64), "u": _normal(64, 64)},
    [{"ids": np.array([3, 9, 0])}],
    {"ids": ((1,), (64,), (70,))},
)
CACHE = Case(
    """(float[1, 8] x, float[p, 8] past) => (float[8] y, float[q, 8] present) {
        present = Concat<axis=0>(past, x)  y = ReduceSum<keepdims=0>(present, zero) }""",
    {"zero": np.array([0])},
    [{"x": _normal(1, 8), "past": np.zeros((0, 8), np.float32)}],
    {"past": ((0, 8), (2, 8), (5, 8))},
)
VALUES = Case(
    '(float[1, 1, 4, 4] x, float[4] scales) => (float[1, 1, h, w] y) { y = Resize<mode="linear">(x, "", scales) }',
    {},
    [{"x": _normal(1, 1, 4, 4), "scales": np.float32([1, 1, scale, scale])} for scale in (1.5, 2.5)],
)
LAYERS = Case(
    "(float[40, 32] x) => (float[40, 32] y) { p = MatMul(x, u)  h = Relu(p)  y = MatMul(h, v) }",
    {"u": _normal(32, 32), "v": _normal(32, 32)},
    [{"x": 8 * _normal(40, 3) @ _normal(3, 32) + _normal(40, 32) / 4}],
)
SAMPLES = {
    "full": (LOOKUP, {"precision": "fp16", "route": "-matmul.tma=on"}),
    "lean": (LOOKUP, {"precision": "fp16", "route": "-matmul.tma=on"}),
    "state": (CACHE, {"state": {"past": "present"}}),
    "values": (VALUES, {"inputs": VALUES.feeds}),
    "int8": (LAYERS, {"inputs": LAYERS.feeds, "precision": "int8", "route": "-precision.keep=1"}),
}

if __name__ == "__main__":
    for name, (case, options) in SAMPLES.items():
        engine = hotroute.build(case.model, target="sm_90", profile=case.profile, strict=True, **options)
        engine.save(FOLDER / f"{name}.plan", source=name != "lean")
