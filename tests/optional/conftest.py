from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--seeded", action="store_true", help="exports.py: seeded weights, and nothing is downloaded")
    parser.addoption("--piper", type=Path, help="exports.py: a Piper voice's ONNX file, in place of the download")
    parser.addoption("--kokoro", type=Path, help="kokoro.py: a folder of its files, in place of the downloads")
