import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import hotroute
from hotroute import ep
from hotroute.runtime.cuda.probe import gpus
from tests.ep.sessions import (
    FAILURE,
    GPU_MEMORY,
    assert_matches,
    dense,
    needs_real_kernels,
    profile,
    session,
    session_options,
    split,
    what_ran,
)
from tests.model.text import normal


def writing(path, **more):
    return {"ep.context_enable": 1, "ep.context_file_path": path} | {f"ep.context_{k}": v for k, v in more.items()}


def saved(embed=False, **attributes):
    """An EPContext model of `dense` in the folder `out`, with attributes changed, or with None removed."""
    Path("out").mkdir()
    ep.save_context_model(hotroute.build(dense(), "cpu"), "out/m.onnx", embed)
    proto = onnx.load("out/m.onnx")
    node = proto.graph.node[0]
    kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
    node.ClearField("attribute")
    node.attribute.extend(kept + [onnx.helper.make_attribute(k, v) for k, v in attributes.items() if v is not None])
    onnx.save(proto, "out/m.onnx")
    return "out/m.onnx"


@pytest.mark.parametrize("embed", [0, 1])
def test_a_written_model_survives_moving_its_folder(gpu_like, embed, capfd):
    Path("out").mkdir()
    session(split(), gpu_like, writing("out/m.onnx", embed_mode=embed))
    shutil.move("out", "moved")
    assert len(list(Path("moved").iterdir())) == (1 if embed else 3)
    nodes = onnx.load("moved/m.onnx").graph.node
    assert sorted(node.op_type for node in nodes) == ["Det", "EPContext", "EPContext"]
    capfd.readouterr()
    ours = session("moved/m.onnx", gpu_like)
    assert_matches(ours, split(), x=normal(3, 4, 4))
    assert what_ran(ours) == (2, ["Det"])
    assert "Built an engine" not in capfd.readouterr().err


def test_the_model_compiler():
    compiler = onnxruntime.ModelCompiler(session_options(hotroute_device="cpu"), dense().SerializeToString(), True)
    ours = session(compiler.compile_to_bytes(), "cpu")
    assert_matches(ours, dense(), x=normal(3, 32))
    assert what_ran(ours) == (1, [])


@pytest.mark.parametrize("embed", [False, True])
def test_an_engine_saved_as_a_model(device_name, embed):
    engine = hotroute.build(dense("n"), device_name, io="fp16", profile={"x": ((1, 32), (2, 32), (6, 32))})
    ep.save_context_model(engine, "m.onnx", embed)
    ours, feed = session("m.onnx", device_name), {"x": normal(5, 32).astype(np.float16)}
    np.testing.assert_array_equal(ours.run(None, feed)[0], engine.run(feed)["y"], strict=True)
    with pytest.raises(FAILURE, match="range 1 to 6"):
        ours.run(None, {"x": np.zeros((7, 32), np.float16)})
    assert what_ran(ours) == (1, [])


def test_from_memory_a_separate_plan_needs_the_path():
    data = Path(saved()).read_bytes()
    with pytest.raises(FAILURE, match=r"loaded from memory.*ep\.context_file_path"):
        session(data, "cpu")
    for ours in (
        session(data, "cpu", {"ep.context_file_path": "out/m.onnx"}, trt_ep_context_file_path="elsewhere"),
        session(data, "auto", trt_ep_context_file_path="out"),
    ):
        assert_matches(ours, dense(), x=normal(3, 32))
        assert what_ran(ours) == (1, [])


@pytest.mark.parametrize(("path", "written"), [("", "m_ctx.onnx"), ("out", "out/m_ctx.onnx"), ("c.onnx", "c.onnx")])
def test_the_tensorrt_options_write_a_model(path, written):
    Path("out").mkdir()
    onnx.save(dense(), "m.onnx")
    session("m.onnx", "cpu", trt_dump_ep_context_model=1, trt_ep_context_file_path=path, trt_ep_context_embed_mode=1)
    ours = session(Path(written).read_bytes(), "cpu")
    assert_matches(ours, dense(), x=normal(3, 32))
    assert what_ran(ours) == (1, [])


@pytest.mark.parametrize(("path", "written"), [("new", "new/m_ctx.onnx"), ("new/er/c.onnx", "new/er/c.onnx")])
def test_the_tensorrt_options_make_the_folder(path, written):
    onnx.save(dense(), "m.onnx")
    Path("new").write_text("in the way")
    with pytest.raises(FAILURE, match=r"Cannot make the folder .*new"):
        session("m.onnx", "cpu", trt_dump_ep_context_model=1, trt_ep_context_file_path=path)
    Path("new").unlink()
    session("m.onnx", "cpu", trt_dump_ep_context_model=1, trt_ep_context_file_path=path)
    assert_matches(session(written, "cpu"), dense(), x=normal(3, 32))


def test_the_generic_settings_outrank_the_tensorrt_options():
    trt = {"trt_dump_ep_context_model": 1, "trt_ep_context_file_path": "trt.onnx", "trt_ep_context_embed_mode": 1}
    session(dense(), "cpu", {"ep.context_enable": 0}, **trt)
    assert not list(Path().glob("*.onnx"))
    session(dense(), "cpu", writing("generic.onnx", embed_mode=0), **trt)
    assert [file.name for file in Path().glob("*.onnx")] == ["generic.onnx"]
    assert len(list(Path().glob("generic_*.plan"))) == 1


def test_what_cannot_be_written_is_refused():
    with pytest.raises(FAILURE, match=r"one partition; use ep\.context_enable"):
        session(split(), trt_dump_ep_context_model=1, trt_ep_context_file_path="c.onnx")
    with pytest.raises(FAILURE, match="give those of 'x'"):
        session(dense("n"), config=writing("c.onnx"))
    session(dense("n"), config=writing("c.onnx"), **profile("x:1x32", "x:2x32", "x:4x32"))
    assert_matches(session("c.onnx"), dense("n"), x=normal(4, 32))


@pytest.mark.parametrize("embed", [False, True])
def test_a_node_with_no_source_is_taken_if_it_holds_a_plan(embed):
    ours = session(saved(embed, source=None), "cpu")
    assert_matches(ours, dense(), x=normal(3, 32))
    assert what_ran(ours) == (1, [])


@pytest.mark.parametrize("changes", [{"source": "OtherProvider"}, {"source": None, "ep_cache_context": "other data"}])
def test_another_providers_node_is_left(changes, capfd):
    with pytest.raises(Exception, match="EPContext"):
        session(saved(True, **changes), "cpu")
    assert "Claimed 0 of 1 nodes" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["../outside.plan", "link.plan", "{}/outside.plan"])
def test_a_path_that_leaves_the_folder_is_refused(name, tmp_path):
    path = saved(ep_cache_context=name.format(tmp_path))
    hotroute.build(dense(), "cpu").save("outside.plan")
    Path("out/link.plan").symlink_to("../outside.plan")
    with pytest.raises(FAILURE, match="not a path within the model's folder"):
        session(path, "cpu")


def test_a_missing_or_mistaken_plan_is_refused():
    path = saved(ep_cache_context="other.plan", notes=None)
    with pytest.raises(FAILURE, match="Cannot read the plan"):
        session(path, "cpu")
    hotroute.build(dense(), "cpu", io="fp16").save("out/other.plan")
    with pytest.raises(FAILURE, match="but its plan takes"):
        session(path, "cpu")


@pytest.mark.gpu
def test_a_plan_for_another_architecture_is_built_again_if_asked(capfd):
    other = "sm_80" if gpus()[0].capability != 80 else "sm_90"
    ep.save_context_model(hotroute.build(dense(), "cuda", target=other), "m.onnx")
    with pytest.raises(FAILURE, match=f"built for {other}"):
        session("m.onnx", "cuda")
    ours = session("m.onnx", "cuda", trt_engine_hw_compatible=1)
    assert "is built again" in capfd.readouterr().err
    assert_matches(ours, dense(), x=normal(3, 32))
    assert what_ran(ours) == (1, [])


@pytest.mark.gpu
def test_a_plan_with_cpu_islands_takes_tensors_on_the_gpu():
    ep.save_context_model(hotroute.build(split(), "cuda"), "m.onnx")
    ours = session("m.onnx", GPU_MEMORY)
    for seed in range(3):
        assert_matches(ours, split(), x=normal(3, 4, 4, seed=seed))
    assert what_ran(ours) == (1, [])


def test_a_model_of_format_2_still_runs():
    ours = session(Path(__file__).parents[1] / "formats/v2/context.onnx", "cpu")
    assert_matches(ours, dense(), x=normal(3, 32))
    assert what_ran(ours) == (1, [])


@pytest.mark.parametrize("origin", ["v1", "v2", "engine", "session"])
def test_another_models_plan_in_its_place_is_refused(origin):
    if origin == "engine":
        ep.save_context_model(hotroute.build(dense(), "cpu"), "context.onnx")
    elif origin == "session":
        session(dense(), "cpu", writing("context.onnx"))
    else:
        for file in (Path(__file__).parents[1] / "formats" / origin).glob("context[._]*"):
            shutil.copyfile(file, file.name)
    (plan,) = Path().glob("*.plan")
    hotroute.build(dense(seed=1), "cpu").save(plan)
    with pytest.raises(FAILURE, match=f"{plan.name} is not the plan that node"):
        session("context.onnx", "cpu")


@pytest.mark.parametrize("name", ["m.onnx", "w.data"])
def test_a_written_model_does_not_replace_its_source(name):
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="w.data")
    before = Path(name).read_bytes()
    with pytest.raises(FAILURE, match="would replace a model"):
        session("m.onnx", "cpu", trt_dump_ep_context_model=1, trt_ep_context_file_path=name)
    assert Path(name).read_bytes() == before and not list(Path().glob("*.plan"))


@pytest.mark.parametrize("writer", ["engine", "session", "compiler"])
def test_a_written_model_replaces_only_another(writer):
    def write(path, model):
        if writer == "engine":
            return ep.save_context_model(hotroute.build(model, "cpu"), path)
        if writer == "compiler":
            options = session_options(hotroute_device="cpu")
            return onnxruntime.ModelCompiler(options, model.SerializeToString()).compile_to_file(path)
        return session(model, "cpu", trt_dump_ep_context_model=1, trt_ep_context_file_path=path)

    others = {"other.onnx": dense(seed=2).SerializeToString(), "notes.txt": b"\xff mine"}
    for name, content in others.items():
        Path(name).write_bytes(content)
    Path("link.onnx").symlink_to("other.onnx")
    for name in (*others, "link.onnx"):
        with pytest.raises((hotroute.Error, FAILURE), match="would replace a file that is not an EPContext model"):
            write(name, dense())
    assert {name: Path(name).read_bytes() for name in others} == others and not list(Path().glob("*.plan"))

    Path("context.onnx").touch()
    for model in dense(), dense(seed=1):
        write("context.onnx", model)
        assert_matches(session("context.onnx", "cpu"), model, x=normal(3, 32))


@pytest.mark.parametrize("name", ["context.onnx", "context_embedded.onnx"])
def test_a_model_of_the_first_release_still_runs(name, device):
    needs_real_kernels(device)
    if device not in ("cpu", "sim") and gpus()[0].capability != 90:
        pytest.skip("its plan is for sm_90")
    ours = session(Path(__file__).parents[1] / "formats/v1" / name, device)
    assert_matches(ours, dense(), x=normal(3, 32))
    assert what_ran(ours) == (1, [])


def test_only_an_engine_is_saved_as_a_context_model():
    with pytest.raises(hotroute.Error, match="Expected an engine"):
        ep.save_context_model("model.plan", "model_ctx.onnx")
