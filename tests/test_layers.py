"""A package imports only from the layers beneath it. Imports inside functions and for type checking count too."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src" / "hotroute"
VERSION = "hotroute.__version__"
LAYERS = [
    {"core", "runtime.native"},
    {"plan"},
    {"plugins"},
    {"tuning.trial"},
    {"tuning.space"},
    {"tuning.strategies"},
    {"compiler.ir", "model", "runtime", "tuning"},
    {"runtime.cuda", "runtime.sim", "model.ort", "tuning.report"},
    {"compiler.frontend", "cpu"},
    {"compiler.numerics"},
    {"compiler.passes", "compiler.fusion"},
    {"compiler.codegen", "compiler.pipeline"},
    {"compiler.toolchain", "compiler.link"},
    {"compiler.autotune"},
    {"compiler.knobs"},
    {"compiler.refit"},
    {"compiler"},
    {"backends"},
    {"api"},
    {"tuning.engine", "tuning.kernel"},
    {"kerneltune"},
    {"__init__", "events", "metrics"},
    {"trt"},
    {"ep", "serving", "torch"},
    {"cli"},
    {"trtexec"},
    {"__main__"},
]
LEVEL = {package: level for level, layer in enumerate(LAYERS) for package in layer}


def layer_of(name):
    """The longest prefix of a dotted name that `LAYERS` lists."""
    return next((part for part in (".".join(name[:2]), name[0]) if part in LEVEL), None)


def package_of(file):
    return layer_of(file.relative_to(SOURCE).with_suffix("").parts)


def imports(file):
    """The line and dotted name of everything that a file imports."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = ("hotroute", *file.relative_to(SOURCE).parts)[: -node.level] if node.level else ()
            module = ".".join(filter(None, [*parents, node.module]))
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def imported_package(name):
    """None for what any layer may import. A public name such as `hotroute.build` belongs to `__init__`."""
    top, *rest = *name.split("."), ""
    if top != "hotroute" or rest[0] == "__version__":
        return None
    return layer_of(rest) or "__init__"


def test_the_tree_stays_small():
    assert len(list(SOURCE.glob("*/__init__.py"))) <= 14


def test_every_package_has_a_layer():
    assert set(map(package_of, SOURCE.rglob("*.py"))) == set(LEVEL)


@pytest.mark.parametrize("package", sorted(LEVEL))
def test_imports_go_one_way(package):
    upward = [
        f"{file.relative_to(SOURCE)}:{line} imports {name}"
        for file in SOURCE.rglob("*.py")
        if package_of(file) == package
        for line, name in imports(file)
        if (other := imported_package(name)) not in (None, package) and LEVEL[other] >= LEVEL[package]
    ]
    assert upward == []


def module_of(file):
    return ".".join(("hotroute", *file.relative_to(SOURCE).with_suffix("").parts)).removesuffix(".__init__")


def test_no_modules_import_each_other_in_a_cycle():
    files = {module_of(file): file for file in SOURCE.rglob("*.py")}
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for _, name in imports(file) if name != VERSION}
        for module, file in files.items()
    }
    assert "hotroute.trt.context" in graph["hotroute.trt.engine"]
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError lists the modules.
