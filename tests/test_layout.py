"""Rules about which module may import which."""

import ast
import graphlib
import importlib.util
import re

import pytest

from helpers import ROOT

PACKAGES = (ROOT / "tq_hf", ROOT / "kernels" / "tq_kernels", ROOT / "eval" / "tq_eval")


def imports():
    """Module -> the project's modules that it imports, also inside functions."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for package in PACKAGES
        for file in package.rglob("*.py")
    }
    graph = {}
    for name, file in files.items():
        found = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                found |= {source, *(f"{source}.{alias.name}" for alias in node.names)}
        graph[name] = found & files.keys()
    return graph


def test_there_is_no_import_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("tq_kernels.store") < order.index("tq_hf.cache.cache")


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (r"\b(torch|Tensor)(\.\w+)*\._[A-Za-z]|\._version\b|\._cdata\b", "torch_private.py"),
        (r"\bnumba\.(core|np|misc|_\w+)\b", "numba_backend/private.py"),
        (r"\btriton\.(runtime|compiler|backends|_[a-z]\w*)\b", "triton_backend/private.py"),
    ],
)
def test_one_module_uses_each_librarys_private_parts(pattern, owner):
    users = [file for package in PACKAGES for file in package.rglob("*.py") if re.search(pattern, file.read_text())]
    assert users == [PACKAGES[1] / owner]


def test_only_three_folders_use_the_private_parts_of_transformers():
    pattern = r"^\s*from transformers\.|\b(model|config|GenerationMixin)\._[a-z]|\(model\)\._[a-z]"
    users = [file for file in PACKAGES[0].rglob("*.py") if re.search(pattern, file.read_text(), re.MULTILINE)]
    assert {file.relative_to(PACKAGES[0]).parts[0] for file in users} == {"host", "batching", "server"}


def test_the_harness_reaches_the_library_only_through_its_interface():
    used = {other for name, imported in imports().items() if name.startswith("tq_eval") for other in imported}
    assert {name for name in used if name.startswith("tq_hf")} == {"tq_hf.internals"}
