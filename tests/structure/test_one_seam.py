"""Only tests/seam patches the product. Ruff's SLF001 does the same for private attributes."""

import ast
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
EXEMPT = {"seam"}


def root_name(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def imported(tree):
    """The names that come from the product, and those that come from elsewhere."""
    product, others = set(), set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            origin = getattr(node, "module", alias.name)
            (product if origin.startswith("kvferry") else others).add(alias.asname or alias.name.partition(".")[0])
    return product, others


def patches(source):
    """The lines that change a module or class of the product, or patch something that might be the product's."""
    tree = ast.parse(source)
    product, others = imported(tree)

    def is_patch(node):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return root_name(node) in product
            case ast.Call(ast.Name("setattr" | "delattr"), [target, *_]):
                return root_name(target) in product
            case ast.Call(ast.Attribute(attr="setattr" | "delattr" | "setitem" | "delitem"), [target, *_]):
                return root_name(target) not in others
            case ast.Call(function, [target, *_]) if "patch" in ast.unparse(function).split(".")[-2:]:
                is_mock = root_name(function) in others  # and not a MonkeyPatch that is called `patch`
                return is_mock and root_name(target) not in others
        return False

    return [node.lineno for node in ast.walk(tree) if is_patch(node)]


def test_no_other_file_patches_the_product():
    paths = [path for path in TESTS.rglob("*.py") if path.relative_to(TESTS).parts[0] not in EXEMPT]
    assert [f"{path.relative_to(TESTS)}:{line}" for path in paths for line in patches(path.read_text())] == []


@pytest.mark.parametrize(
    ("line", "refused"),
    [
        ("monkeypatch.setattr(limits, 'MAX_PENDING', 1)", True),
        ("patch.setattr('kvferry.engine.protocol.limits.MAX_PENDING', 1)", True),
        ("monkeypatch.setattr(engine, 'send', None)", True),
        ("mock.patch.object(limits, 'MAX_PENDING', 1)", True),
        ("mock.patch('kvferry.engine.protocol.limits.MAX_PENDING', 1)", True),
        ("setattr(limits, 'MAX_PENDING', 1)", True),
        ("limits.MAX_PENDING = 1", True),
        ("monkeypatch.setattr(sys, 'argv', [])", False),
        ("mock.patch.dict(sys.modules, {})", False),
    ],
)
def test_each_way_to_patch_is_seen(line, refused):
    source = f"import sys\nfrom unittest import mock\nfrom kvferry.engine.protocol import limits\n{line}"
    assert patches(source) == ([4] if refused else [])
