"""A tall filter over an image with few channels, as in a ResNet's stem, against ONNX Runtime."""

import numpy as np
import pytest

import hotroute
from hotroute.compiler.ir.groups import Contraction
from tests.compiler.models import Case, assert_close, filters, normal
from tests.compiler.stages import run_tasks


def stem(channels, kernel, strides, pads, dilations=(1, 1), sizes=(23, 26), declared=None, profile=None):
    height, width = declared or sizes
    attributes = f"strides = {list(strides)}, pads = {list(pads)}, dilations = {list(dilations)}"
    text = f"(float[2, {channels}, {height}, {width}] x) => (float[2, 32, a, b] y) {{ y = Conv<{attributes}>(x, w) }}"
    return Case(text, {"w": filters(32, channels, *kernel)}, [{"x": normal(2, channels, *sizes)}], profile)


@pytest.mark.parametrize("seed", range(20))
def test_a_window_becomes_one_row_and_reads_nothing_beyond_itself(seed):
    random = np.random.default_rng(seed)

    def draw(*ranges):
        return [int(random.integers(low, high + 1)) for low, high in ranges]

    (channels,), kernel = draw((1, 4)), draw((5, 8), (2, 8))
    case = stem(channels, kernel, draw((2, 3), (1, 3)), draw(*[(0, 4)] * 4), draw((1, 2), (1, 2)))
    (feed,), (graph, tasks) = case.feeds, case.scheduled("-precision=fp32")
    (group,) = (task.group for task in tasks if isinstance(task.group, Contraction))
    assert group.k == 8 * channels * kernel[1]
    feed["x"][1, 0, 11, 12] = np.nan
    np.testing.assert_allclose(run_tasks(graph, tasks, feed)["y"], case.expected(feed)["y"], atol=1e-4)


@pytest.mark.parametrize("sizes", [(7, 9), (30, 21), (41, 40)])
def test_the_kernels_are_right_at_any_size(sizes, device_name):
    profile = {"x": ((2, 3, 7, 7), (2, 3, 32, 32), (2, 3, 41, 40))}
    case = stem(3, (7, 7), (2, 2), (3, 3, 3, 3), sizes=sizes, declared="hw", profile=profile)
    engine = hotroute.build(case.model, device_name, "fp16", route="-tactic.budget=0", profile=profile)
    assert_close(engine.run(case.feeds[0]), case.expected(case.feeds[0]), 1e-2)
