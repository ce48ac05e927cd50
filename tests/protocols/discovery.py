"""Reads the source of the protocol packages, to find their statements of cost and the functions that communicate."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
from typing import NamedTuple

import grimp

from parties.engine.links import Links

PACKAGES = ["parties.engine", "parties.tensor", "parties.privacy"]
# The tensor type only wraps the engine's protocols, and leaves their costs to them.
PACKAGES_THAT_STATE_COSTS = ("parties.engine.", "parties.privacy.")

_STATEMENT = re.compile(r"^\s*Cost\b([^:\n]*):(.*)$", re.MULTILINE)
_OPERATORS = {ast.Add: "__add__", ast.Sub: "__sub__", ast.Mult: "__mul__", ast.MatMult: "__matmul__"}
_TYPES_WITH_OPERATORS = re.compile(r"\b(Fixed|SecretTensor)\b")


class Function(NamedTuple):
    """A function at the top level of a module, or a method of the class `owner`."""

    module: object
    owner: type | None
    node: ast.FunctionDef

    @property
    def name(self):
        if self.owner:
            return f"{name_of(self.owner)}.{self.node.name}"
        return f"{self.module.__name__}.{self.node.name}"

    @property
    def is_public(self):
        return not any(part.startswith("_") and not part.endswith("__") for part in self.name.split("."))

    @property
    def is_override(self):
        bases = self.owner.__mro__[1:-1] if self.owner else []
        return any(self.node.name in vars(base) for base in bases)


def name_of(definition):
    return f"{definition.__module__}.{definition.__qualname__}"


@functools.cache
def statements():
    """The formula of each line of a docstring that starts with "Cost", by its definition's name and its qualifier."""
    found = {}

    def visit(node, name):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            name += f".{node.name}" if hasattr(node, "name") else ""
            for qualifier, formula in _STATEMENT.findall(ast.get_docstring(node) or ""):
                key = name, qualifier.strip()
                assert key not in found, f"{name} states one cost twice"
                found[key] = formula.strip()
        for child in ast.iter_child_nodes(node):
            visit(child, name)

    for module, tree in _syntax_trees().items():
        visit(tree, module.__name__)
    return found


@functools.cache
def communicating():
    """The functions from which a call can reach `Links.send` or `Links.receive`.

    Types are not inferred, so this errs towards too many: `x.name` counts as every method of that name in the modules
    that the caller's module imports, directly or not. A local function that is wrongly found states `Cost: rounds=0`.
    """
    functions = list(_functions())
    callees = {function.name: _callees(function, functions) for function in functions}
    reached = {name_of(Links.send), name_of(Links.receive)}
    while callers := {name for name, called in callees.items() if called & reached} - reached:
        reached |= callers
    return [function for function in functions if function.name in reached and function.owner is not Links]


@functools.cache
def _syntax_trees():
    modules = []
    for name in PACKAGES:
        package = importlib.import_module(name)
        modules.append(package)
        modules += [
            importlib.import_module(found.name) for found in pkgutil.walk_packages(package.__path__, f"{name}.")
        ]
    return {module: ast.parse(inspect.getsource(module)) for module in modules}


@functools.cache
def _visible_modules():
    graph = grimp.build_graph("parties", cache_dir=None)
    return {module: graph.find_upstream_modules(module.__name__) | {module.__name__} for module in _syntax_trees()}


def _functions():
    for module, tree in _syntax_trees().items():
        for node in tree.body:
            if isinstance(node, ast.FunctionDef):
                yield Function(module, None, node)
            elif isinstance(node, ast.ClassDef):
                methods = [child for child in node.body if isinstance(child, ast.FunctionDef)]
                yield from (Function(module, getattr(module, node.name), method) for method in methods)


def _callees(caller, functions):
    """The names of all that the body refers to, with the bodies of its nested functions."""
    namespace = vars(caller.module)
    may_use_operators = _TYPES_WITH_OPERATORS.search(caller.name + ast.unparse(caller.node))
    definitions = []
    method_names = set()
    for node in ast.walk(ast.Module(caller.node.body, [])):
        if isinstance(node, ast.Name):
            definitions.append(namespace.get(node.id))
        elif isinstance(node, ast.Attribute):
            base = namespace.get(node.value.id) if isinstance(node.value, ast.Name) else None
            if inspect.ismodule(base):
                definitions.append(getattr(base, node.attr, None))
            else:
                method_names.add(node.attr)
        elif isinstance(node, ast.BinOp | ast.AugAssign) and may_use_operators:
            method_names.add(_OPERATORS.get(type(node.op)))

    names = set()
    for definition in definitions:
        if inspect.isclass(definition):
            names.add(f"{name_of(definition)}.__init__")
        elif inspect.isfunction(definition) or hasattr(definition, "cache_info"):
            names.add(name_of(definition))
    visible = _visible_modules()[caller.module]
    for function in functions:
        if function.owner and function.node.name in method_names and function.module.__name__ in visible:
            names.add(function.name)
    return names
