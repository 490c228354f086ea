"""Plans that hold every kind of kernel, built with no GPU and checked on one against ONNX Runtime.

    python -m tests.optional.carried write FOLDER [--target sm_80] [--gpu sm_90]
    python -m tests.optional.carried run FOLDER

This runs one machine's Triton on another's GPU. If `--target` is older than `--gpu`, its PTX is assembled for that GPU,
which checks its answers and not its speed. `run` compiles nothing, so it is quick enough for compute-sanitizer.
The plans repeat their weights, so pack the folder with xz to move it.
"""

import argparse
import base64
import itertools
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

import hotroute
from hotroute.compiler.autotune import estimated
from hotroute.compiler.build import GpuCompiler
from hotroute.compiler.codegen.tactics import tactics
from hotroute.compiler.ir.target import Target
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.toolchain import worker
from hotroute.compiler.toolchain.kernel_cache import KernelCache, own_folder
from hotroute.core.options import BuildOptions
from hotroute.model import Model
from hotroute.model.ort import reference
from hotroute.plan.file import read_plan, write_plan
from tests.compiler.codegen import test_packed_weights, test_specialised, test_specialised_attention
from tests.compiler.models import Case, assert_close, ints, normal
from tests.compiler.passes import test_moments
from tests.compiler.routines.test_counts import detections
from tests.compiler.routines.test_recurrence import layer
from tests.compiler.test_knobs import MODELS
from tests.plugins import test_detection, test_shipped
from tests.plugins.models import single
from tests.runtime import decoders

TOLERANCES = {"fp16": 1e-2, "fp32": 1e-4, "tf32": 1e-2, "bf16": 6e-2, "int8": 6e-2, "fp8": 1.5e-1}
MULTIPROCESSORS = 6
"""So few that small models have several waves of tiles."""
LARGE = ("many tiles", "two tilings")
SELECTIONS = """(float[3, 5000] x, int64[3, 5000] at) => (float[a, b] top, float[c, d] sums, float[e, f] added,
        float[g, h] put, int64[i, j] places, int64[k] distinct, float[l, m] zeros) {
    top, _ = TopK(x, many)  sums = CumSum(x, one)
    added = ScatterElements<axis=1, reduction="add">(x, at, x)  put = ScatterElements<axis=1>(x, at, x)
    r = Relu(x)  places = NonZero(r)  distinct = Unique(at)
    noise = RandomUniformLike(x)  zeros = Floor(noise)
}"""
SUPPRESSION = """(float[2, 200, 4] boxes, float[2, 2, 200] scores) => (int64[n, 3] y) {
    y = NonMaxSuppression(boxes, scores, many, iou)
}"""
REGIONS = """(float[2, 3, 7, 9] x, float[3, 4] boxes) => (float[3, 3, 2, 3] y) {
    y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5>(x, boxes, images)
}"""


def models():
    """Each name, model, profile and feed, with the precisions to build it at."""
    floats = ("fp16", "fp32", "tf32", "bf16")
    decoder, at = decoders.grouped(), np.random.default_rng(0).integers(0, 99, (3, 5000))
    decoder.feeds = [decoders.feed(decoder, 70, 1) | decoders.caches(decoder, 70)]
    decoder.profile = decoders.profile(decoder)
    boxes = np.float32([[0, 0, 17, 13], [3.3, 2.1, 4, 12], [-4, -3, 30, 9]])
    exact = {
        "regions": Case(REGIONS, {"images": ints(1, 0, 1)}, [{"x": normal(2, 3, 7, 9), "boxes": boxes}]),
        "selections": Case(SELECTIONS, {"many": ints(4500), "one": ints(1)[0]}, [{"x": normal(3, 5000), "at": at}]),
        "suppression": Case(SUPPRESSION, {"many": ints(70), "iou": np.float32([0.3])}, [detections(2, 2, 200)]),
    }
    norm = test_moments.block("the operator", 157, 163)
    norm.feeds = [{"x": normal(2, 8, 157, 163)}]
    packed = {
        f"{bits} bits, {rows} rows": test_packed_weights.n_bits(rows, 256, 40, bits, 32, "codes")
        for bits in (4, 8)
        for rows in (1, 37)
    }
    for cases, precisions in (
        ({name: case for name, case in MODELS.items() if name not in LARGE} | {"step": decoder}, floats),
        (exact, ["fp32"]),
        (packed | {"group norm": norm}, ["fp16"]),
        ({name: make() for name, make in test_specialised.CASES.items()}, ["fp16"]),
        ({f"{name} attention": make() for name, make in test_specialised_attention.CASES.items()}, ["fp16"]),
        ({name: make() for name, make in test_specialised.EIGHT_BIT_CASES.items()}, ["int8", "fp8"]),
    ):
        for name, case in cases.items():
            yield name, case.model, case.profile, case.feeds[-1], precisions
    for op in ("LSTM", "GRU"):
        for hidden in (24, 256):
            model, feed = layer(op, 'direction="bidirectional"', hidden, given="b h")
            yield f"{op} of {hidden}", model, None, feed, ["fp16", "fp32"]
    scene, tied, regions = test_shipped.scene(2, 1300, 3), test_detection.tied_scene(False, 1100), test_shipped.REGIONS
    batched = single("BatchedNMSDynamic_TRT", tied, test_shipped.DETECTIONS, **test_detection.BATCHED)
    yield "NMS plugin", test_shipped.nms(scene, 0.5, 0.3, 40), None, scene, ["fp32"]
    yield "batched NMS plugin", batched, None, tied, ["fp32"]
    yield "RoiAlign plugin", single("ROIAlign_TRT", regions, ["y"], output_width=3), None, regions, ["fp32"]


def kind(group, candidate):
    """What sets a kernel apart, other than its sizes."""
    sources = tuple((type(call.source), call.source.entry) for call in candidate.calls if call.source)
    operands = getattr(group, "precision", ""), *(bool(getattr(group, x, None)) for x in ("packing", "margins"))
    return group.kind, *operands, re.sub(r"\d+", "", candidate.name), sources


def plans(model, profile, feed, precision, target, seen):
    """At least one, and as many as it takes to use each kind of kernel not yet in `seen`, with their sources."""
    samples = (feed,) if precision.endswith("8") else ()
    compiler = GpuCompiler(Model.open(model), BuildOptions("cuda:0", profile=profile, inputs=samples, target=target))
    compiler._target = replace(compiler._target, multiprocessors=MULTIPROCESSORS)
    typical = replace(compiler._target, multiprocessors=Target.typical(compiler._target.capability).multiprocessors)
    waiting, sources, route = {}, {}, KNOBS.parse(f"-precision={precision}")

    def choose(graph, tasks, route, pool, progress):
        choices = estimated.choose_by_estimate(tasks, compiler._target, route, pool, progress)
        for group in choices:
            if group not in waiting:
                every = [*tactics(group, compiler._target, route), *tactics(group, typical, route)]
                waiting[group] = (tactic.write() for tactic in every)
            unseen = (each for each in waiting[group] if kind(group, each) not in seen)
            if new := next((each for each in unseen if not estimated.fault(each, pool, typical)), None):
                seen.add(kind(group, new))
                choices[group] = new
        sources.update({c.source.key: c.source for each in choices.values() for c in each.calls if c.source})
        return choices

    with mock.patch.object(compiler, "_choose", choose):
        for number in itertools.count():
            before, plan = len(seen), compiler.build(route).plan
            if number and len(seen) == before:
                return
            yield plan, sources


def assembled_for(gpu, plan, sources):
    """PTX runs on any later GPU."""
    cache, binaries = KernelCache(own_folder()), {}
    for key, binary in plan.binaries.items():
        source = sources[key]
        _, ptx = cache.get_with_ptx(source, int(plan.target[3:]))
        reply = worker._assemble(ptx, int(gpu[3:]), **vars(source))
        binaries[key] = replace(binary, cubin=base64.b64decode(reply["cubin"]))
    return replace(plan, target=gpu, binaries=binaries)


def write(folder, target, gpu):
    seen = set()
    for place, (name, model, profile, feed, precisions) in enumerate(models()):
        (case := folder / f"{place} {name}").mkdir(parents=True, exist_ok=True)
        for precision in (each for each in precisions if each != "fp8" or int(target[3:]) >= 89):
            for number, (plan, sources) in enumerate(plans(model, profile, feed, precision, target, seen)):
                plan = plan if gpu == target else assembled_for(gpu, plan, sources)
                write_plan(plan, case / f"{precision}.{number}.plan")
        print(f"{name}: {len(seen)} kinds so far", flush=True)


def run(folder, device):
    paths, failures = sorted(folder.rglob("*.plan")), 0
    feeds = {f"{place} {name}": feed for place, (name, _, _, feed, _) in enumerate(models())}
    answers = {}
    for path in paths:
        feed = feeds[name := path.parent.name]
        if name not in answers:
            answers[name] = reference(Model.from_source(read_plan(path).source))(feed)
        try:
            context = hotroute.load(path, device).context()
            for _ in range(2):  # The second run is a CUDA graph.
                assert_close(context.run(feed), answers[name], TOLERANCES[path.name.partition(".")[0]])
        except (AssertionError, hotroute.Error) as error:
            failures += 1
            print(f"{path}: {error}", flush=True)
    print(f"{len(paths) - failures} of {len(paths)} plans are right")
    return failures or not paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.optional.carried", description=__doc__)
    parser.add_argument("action", choices=("write", "run"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--gpu", default="sm_90")
    parser.add_argument(
        "--device", default="cuda", help="sim compiles each model again, and so checks only this script"
    )
    options = parser.parse_args()
    if options.action == "write":
        write(options.folder, options.target, options.gpu)
    else:
        sys.exit(bool(run(options.folder, options.device)))
