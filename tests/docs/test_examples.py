import multiprocessing
import re
import shlex
from concurrent.futures import ProcessPoolExecutor

import pytest
import typer

import hotroute
from hotroute.cli.app import app
from hotroute.runtime.native.library import PROVIDER
from tests.docs.exceptions import COMPILED, NEEDS_NVCC, NOT_RUN, ON_SIM, among
from tests.docs.pages import PAGES, ROOT, examples
from tests.docs.runner import run_page, runnable

EXAMPLES = [example for page in PAGES for example in examples(page)]


@pytest.fixture(scope="module")
def reader():
    """A process apart, since examples register providers and plugins for good, and must see no GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda page, folder: pool.submit(run_page, page, folder).result()


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(reader, page, tmp_path):
    if page.name == "onnxruntime.md" and PROVIDER.is_stale():
        PROVIDER.compile(hotroute.__version__)
    reader(page, tmp_path)
    text = "\n".join(example.text for example in runnable(page))
    promised = re.findall(r'(?: -o |--saveEngine=|--exportTimes=|--journal |journal="|\.save\(")([\w.]+)', text)
    assert [name for name in promised if not (tmp_path / name).exists()] == []


@pytest.mark.parametrize(
    "block",
    [
        "python\nhotroute.load('absent.plan')",
        "sh\nhotroute verify absent.plan",
        "sh\nhotroute doctor \\\n    --no-such-flag",
        "sh\nhotroute-exec --loadEngine=absent.plan",
        "sh\nanother-program",
        "\nhotroute doctor",
    ],
)
def test_an_example_that_is_wrong_or_not_understood_fails_by_its_line(reader, tmp_path, block):
    (page := tmp_path / "page.md").write_text(f"# Title\n\n```{block}\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:4 failed"):
        reader(page, tmp_path)


def test_every_exception_is_still_needed():
    pieces = [*NOT_RUN, *ON_SIM, *COMPILED, *NEEDS_NVCC]
    assert [piece for piece in pieces if not any(piece in example.text for example in EXAMPLES)] == []


OWN_MODULE = re.compile(r"python -m ((?:benchmarks|examples|tests)\b[\w.]*)")


def test_commands_that_are_not_run_name_real_flags_and_files():
    commands = typer.main.get_command(app).commands
    unknown = []
    for example in EXAMPLES:
        if example.language == "sh" and among(NOT_RUN, example):
            program, *words = shlex.split(example.text, comments=True)
            if program == "hotroute":
                flags = {flag for parameter in commands[words[0]].params for flag in parameter.opts}
                unknown += [word for word in words if word.startswith("-") and word.partition("=")[0] not in flags]
            files = re.findall(r"\b(?:examples|scripts|tests)/[\w./]+", example.text)
            modules = [ROOT / name.replace(".", "/") for name in OWN_MODULE.findall(example.text)]
            unknown += [file for file in files if not (ROOT / file).exists()]
            unknown += [module for module in modules if not (module.is_dir() or module.with_suffix(".py").exists())]
    assert unknown == []
