"""The structure of the package: import layers, type annotations and lazy imports."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pyro_np

PACKAGE_DIRECTORY = Path(pyro_np.__file__).parent
#: Top-level modules, lowest layer first. A module imports only from lower layers.
LAYERS = [
    {"checks"},
    {"seeding", "modes", "files", "resampling", "configuration", "numerics"},
    {"batch", "nn", "likelihoods", "tempering"},
    {"ranges"},
    {"source", "infer", "linear_gaussian"},
    {"programs", "bases", "periodicity"},
    {"models"},
    {"guides", "tables"},
    {"data", "evaluation", "storage"},
    {"zoo", "contrib"},
    {"plot"},
    {"training"},
    {"cli"},
    {"__init__", "__main__"},
]
LAYER_INDEX = {name: index for index, layer in enumerate(LAYERS) for name in layer}


def walk_package():
    """Yield `(path, node)` for every syntax node in the package, with `path` relative to it."""
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.relative_to(PACKAGE_DIRECTORY), node


def test_modules_import_only_from_lower_layers():
    violations = []
    for path, node in walk_package():
        parts = path.with_suffix("").parts
        if isinstance(node, ast.ImportFrom) and node.level == len(parts):
            names = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
            violations += [f"{path} imports {name}" for name in names if LAYER_INDEX[name] >= LAYER_INDEX[parts[0]]]
    assert not violations


def test_heavy_libraries_are_imported_lazily():
    code = "import sys, pyro_np; print({'matplotlib', 'pandas', 'torchvision'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


#: The words that end the name of a parameter that is a network, source, basis, quadrature or likelihood.
TYPED_ROLES = {"net", "network", "tasks", "source", "basis", "quadrature", "likelihood"}


def test_no_network_source_basis_or_likelihood_is_typed_any():
    violations = []
    for path, node in walk_package():
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            name = node.arg if isinstance(node, ast.arg) else ast.unparse(node.target)
            alternatives = ast.unparse(node.annotation).split(" | ")
            if re.split(r"[._]", name)[-1] in TYPED_ROLES and "Any" in alternatives:
                violations.append(f"{path}:{node.lineno} {name}")
    assert not violations
