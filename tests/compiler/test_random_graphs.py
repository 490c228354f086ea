"""Random models under random routes match ONNX Runtime. `pytest tests/compiler --exhaustive` tries thousands."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import hotroute
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.pipeline import PASSES
from tests.compiler import test_knobs
from tests.compiler.codegen import test_packed_weights
from tests.compiler.numerics import test_half_storage, test_hazards
from tests.compiler.random_graphs import SMALL, random_case
from tests.compiler.stages import imported, verified
from tests.runtime import decoders


def references(case):
    """Each feed that ONNX Runtime accepts, with its outputs. It refuses empty tensors in some operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    for feed in case.feeds:
        try:
            yield feed, dict(zip(names, session.run(None, feed), strict=True))
        except (Fail, InvalidArgument, RuntimeException):
            continue


def compare(seed, device, scale=SMALL, second_opinion=None):
    """Returns how many feeds were compared. Outputs that differ may instead match `second_opinion(model, feed)`."""
    case = random_case(seed, scale)
    engine = hotroute.build(case.model, device, route=case.route, profile=case.profile, strict=True)
    compared = 0
    for feed, expected in references(case):
        outputs = engine.run(feed)
        try:
            assert_matches(case, outputs, expected)
        except AssertionError:
            if second_opinion is None:
                raise
            assert_matches(case, outputs, second_opinion(case.model, feed))
        compared += 1
    return compared


def assert_matches(case, outputs, expected):
    pools = any(node.op_type.endswith("Pool") for node in case.model.graph.node)
    for name, reference in expected.items():
        actual = outputs[name]
        if pools and not reference.size:  # ONNX Runtime finds one window in an empty axis, and ONNX none
            actual, reference = actual.ravel(), reference.ravel()
        # The inputs are of order 1, and an output that cancels to less keeps their rounding errors.
        scale = np.abs(reference[np.isfinite(reference)]).max(initial=1) if reference.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, reference, 0, case.tolerance * scale, err_msg=name, strict=True)


def test_random_graphs_match_onnxruntime(device_name, exhaustive):
    seeds = range(3000 if exhaustive else 100 if device_name == "sim" else 4)
    compared, failures = 0, {}
    for seed in seeds:
        try:
            compared += compare(seed, device_name)
        except Exception as error:
            failures[seed] = error
    assert failures == {}
    assert compared >= len(seeds)


def test_every_pass_fires_and_keeps_the_meaning(exhaustive):
    """Each stage is verified and evaluated in NumPy, which is quick, so that a failure names the pass at fault."""
    fired = set().union(*map(test_hazards.check, range(len(test_hazards.KINDS))))
    for seed in range(3000 if exhaustive else 100):
        case = random_case(seed)
        for feed, _ in list(references(case))[:1]:
            try:
                graph = imported(case.model, case.profile)
                fired |= verified(graph, KNOBS.parse(case.route), feed, case.tolerance, least_peak=1)[2]
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
    decoder = decoders.grouped()
    feed = decoders.feed(decoder, 3, 2) | decoders.caches(decoder, 3)
    fired |= verified(imported(decoder.model, decoders.profile(decoder)), KNOBS.parse(""), feed, 1e-5)[2]
    quantized = test_packed_weights.n_bits(1, 64, 8, 4, 32, None)
    fired |= verified(imported(quantized.model), KNOBS.parse(""), quantized.feeds[0], 1e-5)[2]
    for large in (test_knobs.MODELS[name] for name in ("deep matmuls", "padded attention")):
        fired |= verified(imported(large.model), KNOBS.parse(""), large.feeds[0], 1e-5)[2]
    half = test_half_storage.quotient(next(iter(test_half_storage.QUOTIENTS)))
    fired |= verified(imported(half.model), KNOBS.parse(""), {"x": np.ones((4, 64), np.float16) * 3}, 2e-3)[2]
    assert fired == {run.__name__ for run in PASSES}


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_triton_compiles_random_graphs(target, exhaustive):
    seeds, kernels = range(100 if exhaustive else 1), 0
    for case in map(random_case, seeds):
        engine = hotroute.build(case.model, route=case.route, profile=case.profile, target=target, strict=True)
        kernels += len(engine.plan.binaries)
    assert kernels >= len(seeds)
