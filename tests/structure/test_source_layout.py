"""Rules of the source's layout that neither ruff nor import-linter can state."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = "engine", "kernels", "transport"
MAX_FILES = 15


def module_name(path):
    return ".".join(["kvferry", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")


def imports(source, modules):
    """Those of these modules that a source names, also within a function or only for type checkers."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in modules else node.module for name in names}
    return found & set(modules)


def cycle(sources):
    """A cycle among these modules, or None."""
    try:
        graphlib.TopologicalSorter({name: imports(source, sources) for name, source in sources.items()}).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_each_other():
    sources = {module_name(path): path.read_text() for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
    sources["kvferry.engine"] = ""  # its names load on first use
    assert "kvferry.engine.api.parts" in imports(sources["kvferry.engine.api.lifetime"], sources)
    assert cycle(sources) is None


@pytest.mark.parametrize(
    "source", ["import p.a", "from p import a", "def f():\n from p.a import x", "if TYPE_CHECKING:\n from p.a import X"]
)
def test_every_kind_of_import_can_close_a_cycle(source):
    assert cycle({"p.a": "import p.b", "p.b": ""}) is None
    assert set(cycle({"p.a": "import p.b", "p.b": source})) == {"p.a", "p.b"}


def test_no_folder_has_too_many_files():
    tops = *PACKAGES, "benchmarks", "docs", "examples", "tests"
    files = (path.relative_to(ROOT) for name in tops for path in (ROOT / name).rglob("*") if path.is_file())
    counts = Counter(str(path.parent) for path in files if "__pycache__" not in path.parts)
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}
