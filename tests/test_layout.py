import ast
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import symnet

ROOT = Path(__file__).parent.parent


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("trained_ops", ("symnet.trained_ops.", "symnet.errors.")),
        ("compiler", ("symnet.compiler.", "symnet.trained_ops.", "symnet.errors.")),
    ],
)
def test_imports_point_one_way(folder, allowed):
    ours = [
        (path.name, name)
        for path in (ROOT / folder).rglob("*.py")
        for name in imported_modules(path)
        if name.startswith(("symnet", "benchmarks", "tests", "."))
    ]
    assert ours and not [(file, name) for file, name in ours if not name.startswith(allowed)]


def test_the_errors_import_nothing_of_ours():
    assert not [name for name in imported_modules(ROOT / "symnet" / "errors.py") if name.startswith("symnet")]


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {
        "symnet",
        *(found.name for found in pkgutil.walk_packages(symnet.__path__, "symnet.") if found.ispkg),
    } == set(listed)


def test_no_submodule_hides_an_exported_function():
    assert {found.name for found in pkgutil.iter_modules(symnet.__path__)} & set(symnet.__all__) == {"formulas", "nn"}


def test_heavy_libraries_load_late():
    code = """if True:
        import sys, symnet
        assert "torch" not in sys.modules
        symnet.compile("sin(x)*y")(1, 2)
        assert not {"scipy", "matplotlib", "pygraphviz", "openpyxl", "pandas"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
