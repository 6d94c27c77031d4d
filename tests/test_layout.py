"""Rules of the source that import-linter cannot hold."""

import ast
import re
import sys
from importlib import metadata
from pkgutil import resolve_name

import pytest
from places import ROOT

PACKAGES = ("finetune", "heads", "evaluators")
PRIVATE = re.compile(r"_[a-zA-Z]\w*")
OF_TORCH = {"_apply", "_base", "_buffers", "_modules", "_step_supports_amp_scaling"}
ALSO_OF_LIBRARIES = OF_TORCH | {"_replace", "_fields", "_from_config"}


def names_of(tree):
    """The private names that a module defines, and those that it uses."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
            ):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name):
                used.add(name)
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
                used.add(name)
    return set(filter(PRIVATE.fullmatch, defined)), set(filter(PRIVATE.fullmatch, used))


def trespasses(sources):
    names = {module: names_of(ast.parse(source)) for module, source in sources.items()}
    ours = set().union(*(defined for defined, _ in names.values())) - ALSO_OF_LIBRARIES
    return [(module, name) for module, (defined, used) in names.items() for name in sorted((used - defined) & ours)]


def test_no_module_uses_the_private_names_of_another():
    files = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    assert trespasses({str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in files}) == []


@pytest.mark.parametrize("use", ["run._hooks", "run._hooks = 1", "getattr(run, '_hooks', 0)", "from run import _hooks"])
def test_each_way_to_a_private_name_is_seen(use):
    assert trespasses({"run": "_hooks = []", "other": use}) == [("other", "_hooks")]


def test_the_tests_have_a_folder_for_each_package():
    packages = {path.parent.name for path in ROOT.glob("finetune/*/__init__.py")} | {"heads", "evaluators"}
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} == packages


def imports_of(*folders):
    """The dotted name of all that the files import."""
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Import(names=names):
                    yield from (each.name for each in names)
                case ast.ImportFrom(module=module, names=names, level=0):
                    yield from (f"{module}.{each.name}" for each in names)


def test_what_the_benchmarks_import_of_ours_exists():
    ours = {name for name in imports_of("benchmarks") if name.partition(".")[0] in PACKAGES}
    assert len(ours) > 5
    assert all(map(resolve_name, ours))


def test_setup_names_each_library_that_the_source_imports():
    for_users = (ROOT / "setup.py").read_text().partition('"dev": [')[0]
    declared = set(re.findall(r'"([\w-]+)[">[]', for_users))
    imported = {name.partition(".")[0] for name in imports_of(*PACKAGES)} - {*PACKAGES, *sys.stdlib_module_names}
    imported.discard("pandas")  # for a type annotation alone
    providers = metadata.packages_distributions()
    providers = {name: {each.lower().replace("_", "-") for each in providers[name]} for name in imported}
    assert {name for name in imported if declared.isdisjoint(providers[name])} == set()
