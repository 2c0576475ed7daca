"""Prints each name of Ray's core that the wheel's allowed modules use, and that does not resolve.

It reads their source, so it also sees the names that no program reaches. It needs no cluster.
"""

import ast
import importlib
import json
from importlib.util import find_spec
from pathlib import Path

import ray

from roost.ray_compat import refusals, wheel
from roost.ray_compat.ray_module import RayModule

FOLDER = Path(wheel.find().folder)
NOT_LOADED = {"benchmarks", "examples", "tests", "tuned_examples"}


def allowed_files():
    for module in sorted(wheel.ALLOWED):
        path = FOLDER.joinpath(*module.split(".")[1:])
        files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
        for file in filter(Path.exists, files):
            if NOT_LOADED.isdisjoint(file.relative_to(FOLDER).parts):
                yield file


class Names(ast.NodeVisitor):
    """Collects the dotted paths that a module uses, through its imports and its plain aliases."""

    def __init__(self):
        self.used, self._bound = set(), {}

    def visit_If(self, node):
        if ast.unparse(node.test).endswith("TYPE_CHECKING"):
            node.body = []
        self.generic_visit(node)

    def visit_FunctionDef(self, node):
        outer = dict(self._bound)
        for argument in (*node.args.args, *node.args.kwonlyargs):
            self._bound.pop(argument.arg, None)
        self.generic_visit(node)
        self._bound = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Import(self, node):
        for each in node.names:
            self.used.add(each.name)
            top = each.name.partition(".")[0]
            self._bound[each.asname or top] = each.name if each.asname else top

    def visit_ImportFrom(self, node):
        for each in node.names:
            path = f"{'.' * node.level}{node.module}.{each.name}"
            self.used.add(path)
            self._bound[each.asname or each.name] = path

    def visit_Assign(self, node):
        self.generic_visit(node)
        for target in node.targets:
            if isinstance(target, ast.Name):
                self._bound[target.id] = self._path(node.value)

    def visit_Attribute(self, node):
        if isinstance(node.ctx, ast.Load) and (path := self._path(node)):
            self.used.add(path)
        else:
            self.generic_visit(node)

    def _path(self, node):
        if isinstance(node, ast.Attribute):
            return (base := self._path(node.value)) and f"{base}.{node.attr}"
        return self._bound.get(node.id) if isinstance(node, ast.Name) else None


def first_missing(path):
    """Return the shortest part of this path that does not resolve, or None."""
    found, so_far = ray, "ray"
    for name in path.split(".")[1:]:
        so_far += f".{name}"
        if wheel.allowed_root(so_far):
            return None
        if isinstance(found, RayModule) and find_spec(inner := f"{found.__name__}.{name}"):
            found = importlib.import_module(inner)
        elif isinstance(found, RayModule | refusals.StandIn | type):
            # A property is not run, as it may need a cluster.
            if isinstance(getattr(type(found), name, None), property):
                return None
            if not hasattr(found, name):
                return so_far
            found = getattr(found, name)
    return None


missing = {}
for file in allowed_files():
    names = Names()
    names.visit(ast.parse(file.read_bytes()))
    for path in names.used:
        if path.startswith("ray.") and (name := first_missing(path)):
            missing.setdefault(name, []).append(str(file.relative_to(FOLDER)))
Path("missing.json").write_text(json.dumps({"version": ray.__version__, "missing": missing}))
