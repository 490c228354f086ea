"""Real models, from both of PyTorch's exporters, against ONNX Runtime. They take minutes, so name this file:

    pytest tests/optional/exports.py
    pytest tests/optional/exports.py -m gpu -n 14 --seeded --piper voice.onnx

The first downloads the trained weights. The second needs no network: it gives the same architectures seeded weights,
and times no tactics, so that the tests can share a GPU. Piper cannot be exported here, so it needs its file.
The inputs are small on the simulator, and of the usual size on a GPU.

It needs torch, transformers, onnxscript, timm and scikit-image.
"""

import numpy as np
import onnxruntime
import pytest

import hotroute
from benchmarks.mixed_models import seeded_rt_detr

SENTENCES = [
    "A slow start, but the last hour is wonderful.",
    "I wanted my money back.",
    "Dull.",
]
PHONEMES = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
"""Piper's ids for "hello"."""
SPEECH = {"input": PHONEMES, "input_lengths": np.array([15]), "scales": np.float32([0, 1, 0])}
WHISPER_TINY = {"d_model": 384, "encoder_layers": 4, "decoder_layers": 4}
WHISPER_TINY |= {"encoder_attention_heads": 6, "decoder_attention_heads": 6}
TEXT_PROFILE = ((1, 1), (2, 16), (8, 128))


@pytest.fixture
def seeded(request):
    return request.config.getoption("--seeded", default=False)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.set_num_threads(1)  # tests run side by side
    with module.no_grad():
        yield module


@pytest.fixture
def hf(torch):
    return pytest.importorskip("transformers")


@pytest.fixture
def load(seeded, torch):
    """The trained model `name`, or with --seeded one of its configuration, in which every parameter matters."""

    def run(kind, name, **config):
        if not seeded:
            return kind.from_pretrained(name).eval()
        torch.manual_seed(0)
        model = kind(kind.config_class(**config)).eval()
        for module in model.modules():
            if "Norm" in type(module).__name__:
                module.weight.uniform_(0.5, 1.0)
            if hasattr(module, "running_var"):
                module.running_mean.normal_(0, 0.05)
                module.running_var.uniform_(0.8, 1.2)
            if isinstance(getattr(module, "bias", None), torch.Tensor):
                module.bias.normal_(0, 0.02)
        return model

    return run


@pytest.fixture(params=["dynamo", "torchscript"])
def export(request, tmp_path, torch):
    """Exports `forward(model, **inputs)`, with the axes that `axes` names for each input dynamic."""

    def run(model, forward, feed, axes):
        class Wrapper(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, *inputs):
                return forward(self.model, **dict(zip(feed, inputs, strict=True)))

        if request.param == "dynamo":
            dynamic = {"dynamo": True, "dynamic_shapes": (tuple(axes.get(name) for name in feed),) if axes else None}
        else:
            dynamic = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
        inputs = tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(Wrapper().eval(), inputs, tmp_path / "model.onnx", input_names=list(feed), **dynamic)
        return tmp_path / "model.onnx"

    return run


@pytest.fixture
def check(device_name, seeded):
    """Builds the model at `path`, and compares its outputs for each feed with ONNX Runtime's."""

    def run(path, feeds, profile=None, strict=True):
        engine = hotroute.build(path, device_name, route="-tactic.budget=0" * seeded, profile=profile, strict=strict)
        for feed in feeds:
            for actual, wanted in zip(engine.run(feed).values(), reference(path, feed), strict=True):
                assert np.isfinite(wanted).all() and wanted.any()
                np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3 * np.abs(wanted).max(), strict=True)
        return engine.describe()

    return run


def reference(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feed)


def download(name, file):
    return pytest.importorskip("huggingface_hub").hf_hub_download(name, file)


@pytest.fixture
def texts(seeded, device_name):
    """Padded batches of several shapes. MiniLM and DistilBERT share their vocabulary."""

    def batch(rows):
        lengths = np.array([len(row) for row in rows])
        ids = np.array([[*row, *[0] * (lengths.max() - len(row))] for row in rows])
        return {"input_ids": ids, "attention_mask": (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)}

    if seeded:
        rows = [list(np.random.default_rng(length).integers(1000, 9000, length)) for length in (13, 8, 4)]
    else:
        vocabulary = download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(vocabulary)
        tokenizer.no_padding()
        rows = [tokenizer.encode(sentence).ids for sentence in SENTENCES]
    long = [] if device_name == "sim" else [batch([(row * 32)[: 128 - 9 * n] for n, row in enumerate(rows * 2)])]
    return [batch(rows[1:]), batch(rows), batch(rows[2:]), *long]


def photograph(side):
    """A normalised picture of an astronaut."""
    skimage = pytest.importorskip("skimage")
    picture = skimage.transform.resize(skimage.data.astronaut(), (side, side))
    picture = (picture - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": np.ascontiguousarray(picture.transpose(2, 0, 1)[None], np.float32)}


@pytest.fixture
def piper(request, seeded):
    """The path of the voice, or None if it was not given and cannot be downloaded."""
    given = request.config.getoption("--piper", default=None)
    if given or seeded:
        return given
    return download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


@pytest.fixture
def whisper(load, hf, piper, device_name):
    """The model, and the spectrogram of what Piper says, or else of noise. The simulator hears one second of it."""
    model = load(hf.WhisperModel, "openai/whisper-tiny", **WHISPER_TINY)
    if piper:
        sound = reference(piper, SPEECH)[0].ravel()
        sound = np.interp(np.arange(0, sound.size, 22050 / 16000), np.arange(sound.size), sound)
    else:
        sound = np.random.default_rng(0).normal(0, 0.1, 16000)
    features = hf.WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="np").input_features
    if device_name == "sim":
        positions = model.encoder.embed_positions
        model.config.max_source_positions = positions.num_embeddings = 50
        positions.weight.data, features = positions.weight[:50].clone(), features[..., :100]
    return model, np.ascontiguousarray(features)


def check_text(model, output, texts, export, check):
    axes = {name: {0: "batch", 1: "length"} for name in texts[0]}
    path = export(model, lambda m, **x: m(**x)[output], texts[0], axes)
    check(path, texts[1:], dict.fromkeys(axes, TEXT_PROFILE))


def test_detr(load, hf, export, check, device_name):
    pytest.importorskip("timm")
    model = load(hf.DetrForObjectDetection, "facebook/detr-resnet-50", num_labels=91)
    feed, outputs = (
        photograph(64 if device_name == "sim" else 320),
        ("logits", "pred_boxes", "encoder_last_hidden_state"),
    )
    check(export(model, lambda m, **x: tuple(map(m(**x).get, outputs)), feed, {}), [feed], strict=False)


def test_rt_detr(hf, torch, export, check, device_name):
    feed = photograph(64 if device_name == "sim" else 320)
    model = seeded_rt_detr(torch.from_numpy(feed["pixel_values"]), num_queries=30)
    check(export(model, lambda m, **x: tuple(map(m(**x).get, ("logits", "pred_boxes"))), feed, {}), [feed])


def test_resnet50(load, hf, export, check, device_name):
    model = load(hf.ResNetForImageClassification, "microsoft/resnet-50", num_labels=1000)
    feed = photograph(64 if device_name == "sim" else 224)
    check(export(model, lambda m, **x: m(**x).logits, feed, {}), [feed])


def test_minilm(load, hf, texts, export, check):
    config = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    model = load(hf.BertModel, "sentence-transformers/all-MiniLM-L6-v2", **config)
    check_text(model, "last_hidden_state", texts, export, check)


def test_minilm_as_published(seeded, texts, check):
    if seeded:
        pytest.skip("it is a download")
    feeds = [feed | {"token_type_ids": 0 * feed["input_ids"]} for feed in texts[1:]]
    check(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds, {"input_ids": TEXT_PROFILE})


def test_distilbert(load, hf, texts, export, check):
    model = load(hf.DistilBertForSequenceClassification, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    check_text(model, "logits", texts, export, check)


def test_whisper_encoder(whisper, export, check):
    model, features = whisper
    feed = {"input_features": features}
    check(export(model.encoder, lambda m, **x: m(**x).last_hidden_state, feed, {}), [feed])


def test_whisper_decoder_with_a_past(whisper, torch, hf, export, check):
    model, features = whisper
    heard = model.encoder(torch.from_numpy(features)).last_hidden_state
    tokens = torch.tensor([[50258, 50259, 50359, 50363, 2425, 13, 50257]])

    def step(decoder, input_ids, audio, keys, values):
        own = hf.DynamicCache()
        for layer in range(4):
            own.update(keys[layer], values[layer], layer)
        past = hf.EncoderDecoderCache(own, hf.DynamicCache())
        hidden = decoder(input_ids, encoder_hidden_states=audio, past_key_values=past, use_cache=True).last_hidden_state
        return hidden, *(tensor for layer in own.layers for tensor in (layer.keys, layer.values))

    def feed(past):
        cache = model.decoder(tokens[:, :past], encoder_hidden_states=heard, use_cache=True).past_key_values
        layers = cache.self_attention_cache.layers
        keys, values = (np.stack([getattr(layer, name) for layer in layers]) for name in ("keys", "values"))
        return {"input_ids": tokens[:, [past]].numpy(), "audio": heard.numpy(), "keys": keys, "values": values}

    path = export(model.decoder, step, feed(3), {"keys": {3: "past"}, "values": {3: "past"}})
    profile = {name: [(4, 1, 6, past, 64) for past in (1, 8, 447)] for name in ("keys", "values")}
    check(path, [feed(1), feed(6)], profile)


def test_piper(piper, check):
    if piper is None:
        pytest.skip("give its file with --piper")
    check(
        piper, [SPEECH], {"input": ((1, 1), (1, 16), (1, 128)), "output": [(1, 1, 1, 256 * n) for n in (1, 64, 1024)]}
    )
