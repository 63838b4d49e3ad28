"""The packages import each other in one order, and keep their private names to themselves."""

import ast
import importlib
import inspect
from collections import defaultdict
from pathlib import Path

import minitp

ROOT = Path(minitp.__file__).parent
ORDER = [
    "torch_internals",
    "text",
    "figures",
    "ranks",
    "p2p",
    "stages",
    "shards",
    "model",
    "interop",
    "profiling",
    "analysis",
    "bench",
    "training",
    "course",
    "challenge",
    "doctor",
    "cli",
]
AGAINST_THE_ORDER = {("ranks/rendezvous.py", "p2p")}  # the link's probe runs p2p's kernels, before NCCL starts
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def package_of(path):
    return path.parts[0].removesuffix(".py")


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name != "_"


def imports(trees):
    """(file, the package that it imports from, the name) for each import from another package."""
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = [*path.parts[: len(path.parts) - node.level], *filter(None, (node.module or "").split("."))]
                for alias in node.names:
                    if (package := [*source, alias.name][0]) not in (package_of(path), "__version__"):
                        yield path, package, alias.name


def wrong_way(trees):
    return {
        (path.as_posix(), package)
        for path, package, _ in imports(trees)
        if package_of(path) in ORDER and ORDER.index(package) > ORDER.index(package_of(path))
    }


def crossings(trees):
    """Private names that are imported from another package, or that only another package defines."""
    defined_in, uses = defaultdict(set), []
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined_in[node.name].add(package_of(path))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined_in[node.id].add(package_of(path))
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
                    defined_in[node.attr].add(package_of(path))
                uses.append((path, node.attr))
    used = {
        (path.as_posix(), name)
        for path, name in uses
        if defined_in[name] and package_of(path) not in (*defined_in[name], "torch_internals")
    }
    return used | {(path.as_posix(), name) for path, _, name in imports(trees) if is_private(name)}


def test_imports_point_one_way():
    assert {package_of(path) for path in TREES} == {*ORDER, "__init__", "__main__"}
    assert wrong_way(TREES) == AGAINST_THE_ORDER


def test_no_private_name_crosses_a_package():
    assert crossings(TREES) == set()


def test_the_two_checks_notice_a_fault():
    sources = {"ranks/a.py": "from ..model import _helper\nthing._size", "model/b.py": "self._size = 1"}
    trees = {Path(name): ast.parse(source) for name, source in sources.items()}
    assert wrong_way(trees) == {("ranks/a.py", "model")}
    assert crossings(trees) == {("ranks/a.py", "_helper"), ("ranks/a.py", "_size")}


def test_no_class_overrides_a_private_method_of_another_package():
    overrides = []
    for path in TREES:
        if path.name not in ("__main__.py", "flag_gemm.py"):  # the one runs the command, and the other needs Triton
            module = importlib.import_module(
                ".".join(["minitp", *path.with_suffix("").parts]).removesuffix(".__init__")
            )
            for _, cls in inspect.getmembers(module, lambda x: inspect.isclass(x) and x.__module__ == module.__name__):  # noqa: B023
                bases = [base for base in cls.__mro__ if base.__module__.startswith("minitp.")]
                for base in (base for base in bases if base.__module__.split(".")[1] != package_of(path)):
                    overrides += [
                        (cls, n) for n, v in vars(cls).items() if is_private(n) and callable(v) and n in vars(base)
                    ]
    assert overrides == []


def test_no_module_name_starts_with_an_underscore_and_only_the_command_imports_typer():
    assert [path for path in TREES if any(map(is_private, path.parts))] == []
    assert {package_of(path) for path in TREES if "import typer" in (ROOT / path).read_text()} == {"cli"}
