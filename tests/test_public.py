"""The public surface, against public.txt. A line may be added there, or gain an optional parameter, but never go.

`python -m tests.test_public` prints the surface as it is. It is read from the source, since PyTorch may be absent.
`hotroute.trt` is read from its objects, whose classes inherit much. Each has one line, `CLASS | member | member`.
"""

import ast
import enum
import importlib
import inspect
from pathlib import Path

import pytest
import typer

import hotroute.trt as trt
from hotroute.cli.app import app
from hotroute.trtexec import flags

SOURCE = Path(__file__).parent.parent / "src"
PINNED = Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines()
PACKAGES = ["hotroute", *(f"hotroute.{name}" for name in ("events", "metrics", "plugins", "ep", "kerneltune", "torch"))]


def definition(module, name):
    """The statement that defines a module's name, at the end of any chain of imports."""
    path = SOURCE.joinpath(*module.split("."))
    tree = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8"))
    for node in (inner for outer in tree.body for inner in (outer.body if isinstance(outer, ast.If) else [outer])):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return definition(node.module, alias.name)
        elif name_of(node) == name:
            return node
    return None


def name_of(node):
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return getattr(node, "name", "_")


def exported(package):
    return ast.literal_eval(definition(package, "__all__").value)


def described(name, node):
    match node:
        case ast.FunctionDef() if "property" not in map(ast.unparse, node.decorator_list):
            for parameter in ast.walk(node.args):
                if isinstance(parameter, ast.arg):
                    parameter.annotation = None
            yield f"{name}({ast.unparse(node.args)})"
        case ast.ClassDef():
            fields = [name_of(member) for member in node.body if isinstance(member, ast.AnnAssign)]
            yield f"{name}: {', '.join(field for field in fields if field[0] != '_')}" if fields else name
            for member in node.body:
                if (inner := name_of(member)) not in fields and (inner[0] != "_" or inner == "__init__"):
                    yield from described(f"{name}.{inner}", member)
        case ast.stmt():
            yield name


def signature(name, function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return name + str(inspect.Signature(parameters)).replace("self, ", "").replace("(self)", "()")


def members(cls):
    """Those of its own, and of its bases that are not pinned by themselves. One that can be set ends in `=`."""
    if issubclass(cls, enum.Enum):
        yield from (f"{member.name}={member.value}" for member in cls)
    bases = [base for base in cls.__mro__[1:] if base.__name__ in trt.__all__]
    yield from (f"is {base.__name__}" for base in bases[:1])
    inherited = {owner for base in bases for owner in base.__mro__}
    owners = [owner for owner in cls.__mro__ if owner not in inherited and owner.__module__.startswith("hotroute.")]
    settings = {name for owner in owners for name in inspect.get_annotations(owner) if name[0] != "_"}
    found = {name: value for owner in reversed(owners) for name, value in vars(owner).items()}
    for name in sorted({*settings, *found}):
        value = found.get(name)
        if inspect.isfunction(value):
            if name[0] != "_" or name in ("__len__", "__iter__", "__getitem__") or is_called(cls, name):
                yield signature(name, value)
        elif name[0] != "_" and name not in getattr(cls, "__members__", ()) and name != "of":
            yield name + "=" * (not name.isupper() and (name in settings or bool(getattr(value, "fset", None))))
            if inspect.isclass(value):
                yield from (f"{name}.{inner}" for inner in members(value))


def is_called(cls, name):
    """Whether `name` is a constructor that scripts call. Most objects come from a method."""
    made = ("Builder", "Runtime", "OnnxParser", "Refitter", "OnnxParserRefitter", "ILogger", "PluginField", "Weights")
    return name == "__init__" and cls.__name__ in made


def trt_lines():
    for name in trt.__all__:
        value, title = getattr(trt, name), f"hotroute.trt.{name}"
        if inspect.isclass(value):
            yield " | ".join([title, *members(value)])
        else:
            yield signature(title, value) if inspect.isfunction(value) else f"{title}={value}"


def entries(lines):
    """Each member of a line by itself, so that a failure names it."""
    split = [line.split(" | ") for line in lines]
    return {title for title, *_ in split} | {f"{title}: {member}" for title, *rest in split for member in rest}


def commands():
    root = typer.main.get_command(app)
    for title, command in {"hotroute": root, **{f"hotroute {n}": c for n, c in root.commands.items()}}.items():
        yield title
        for parameter in command.params:
            words = parameter.opts if parameter.param_type_name == "option" else [parameter.metavar]
            default = "" if str(parameter.default) in ("None", "False") else f"={parameter.default}"
            yield from (f"{title} {word}{default}" for word in words)
    yield from (f"hotroute-exec {flag}" for group in flags.GROUPS if group is not flags.REFUSED for flag in group.flags)


def surface():
    for module in PACKAGES:
        for name in exported(module):
            yield from described(f"{module}.{name}", definition(module, name))
    yield from commands()
    yield from trt_lines()


def test_nothing_public_is_removed_or_changed():
    assert sorted(entries(PINNED) - entries(surface())) == []


def test_nothing_becomes_public_without_being_pinned():
    assert sorted(entries(surface()) - entries(PINNED)) == []


@pytest.mark.parametrize("package", [package for package in PACKAGES if package != "hotroute.torch"])
def test_every_public_name_can_be_imported(package):
    module = importlib.import_module(package)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
