"""Jinja's sandbox, in which a template also pays for its loops, its text and its calls."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from llamakv.prompt.template.budget import RenderBudget

# Nothing is set while compiling, so Jinja's folding of constants fails and leaves them to run.
_budget: ContextVar[RenderBudget] = ContextVar("budget")

_INSTANT = {"length", "count", "first", "last", "default", "d", "get", "items", "keys", "values"}
_INSTANT |= {"startswith", "endswith", "defined", "undefined", "none", "boolean", "true", "false"}
_INSTANT |= {"string?", "mapping", "iterable", "sequence", "number", "integer", "callable"}
# No chat template has a use for these, and their cost is hard to foresee.
_REFUSED = {"encode", "to_bytes", "translate", "lipsum", "urlize", "striptags", "pprint"}


class Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja environment that charges a `RenderBudget` for what a template does."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def metered(self, source: str) -> Template:
        """Compile the one template of this sandbox."""
        for name in _REFUSED:
            self.filters.pop(name, None)
            self.globals.pop(name, None)
        for table, kind in ((self.filters, ""), (self.tests, "?")):
            for name, function in table.items():
                if _INSTANT.isdisjoint((name, name + kind)):
                    table[name] = _paying(name, function)  # type: ignore[arg-type]
        self.filters.update({f"${f.__name__}": f for f in (_spend, _kept, _read, _copied, _joined)})
        return self.from_string(_Meter().visit(self.parse(source)).set_environment(self))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's templates keep a list of their own. Messages reach a template as copies."""
        edits_list = type(obj) is list and attr in ("append", "pop")
        return edits_list or (attr not in _REFUSED and super().is_safe_attribute(obj, attr, value))

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(obj, Macro | LoopContext):
            _spend(4)  # Their bodies pay for the rest.
            return super().call(context, obj, *args, **kwargs)
        name = str(getattr(obj, "__name__", ""))
        named = [v for key, v in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        if name in _INSTANT or name in ("append", "pop", "Namespace"):
            for given in (*args, *named):
                _kept(given)
            return super().call(context, obj, *args, **kwargs)
        args = tuple(map(_listed, args))
        subject = getattr(getattr(obj, "__wrapped__", obj), "__self__", "")
        _budget.get().call("format_map" if name == "format" else name, subject, [*args, *named])
        return _made(super().call(context, obj, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        smaller = min(budget.copy(left), budget.copy(right))
        if operator == "+":  # Text that is added to again and again is held only once.
            budget.spend(0, smaller)
            return left + right
        if operator == "%" and isinstance(left, str):
            budget.call("format", left, right if isinstance(right, tuple) else [right])
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.copy(1 << max(0, min(2048, left.bit_length() * right)))
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.afford(times * budget.read(repeated) * isinstance(repeated, Sequence))
        return _made(self.binop_table[operator](left, right))


def run(template: Template, variables: Mapping[str, Any]) -> str:
    token = _budget.set(RenderBudget(variables))
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)


def _paying(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def paying(*args: Any, **kwargs: Any) -> Any:
        subject, *rest = map(_listed, args[at:])
        _budget.get().call(name, subject, [*rest, *kwargs.values()])
        return _made(function(*args[:at], subject, *rest, **kwargs))

    return paying


def _listed(value: Any) -> Any:
    """An iterator's items, which can then be counted."""
    if not isinstance(value, Iterator) or isinstance(value, LoopContext):
        return value
    return list(value)


def _made(value: Any) -> Any:
    budget = _budget.get()
    if isinstance(value, Iterator):
        return (item for item in value if _spend(1))
    budget.spend(0, budget.copy(value))
    return value


def _spend(weight: int) -> bool:
    _budget.get().spend(weight)
    return True


def _kept(value: Any) -> Any:
    budget = _budget.get()
    if type(value) is str:
        budget.spend(0, len(value))
    else:
        budget.spend(0, budget.read(value))
    return value


def _read(value: Any) -> Any:
    _budget.get().read(value)
    return value


def _copied(value: Any) -> Any:
    _budget.get().copy(value)
    return value


def _joined(*values: Any) -> str:
    budget = _budget.get()
    sizes = [budget.copy(v) if isinstance(v, str) else budget.read(v) for v in values]
    budget.spend(0, sum(sizes) - max(sizes))
    return "".join(map(str, values))


def _through(function: Callable[..., Any], node: nodes.Expr, *more: nodes.Expr) -> nodes.Filter:
    name = f"${function.__name__}"
    return nodes.Filter(node, name, list(more), [], None, None, lineno=node.lineno)


class _Meter(NodeTransformer):
    """Adds a payment to each thing that repeats, or whose cost depends on a value's size."""

    def __init__(self) -> None:
        self._count = 0

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        before = self._count
        self._count += 1
        match node := super().generic_visit(node):
            case nodes.For() | nodes.Macro() | nodes.CallBlock() | nodes.Block():
                weight = nodes.Const(1 + (self._count - before) // 16, lineno=node.lineno)
                self._count = before
                node.body.insert(0, nodes.ExprStmt(_through(_spend, weight), lineno=node.lineno))
                if isinstance(node, nodes.For) and node.test is not None:
                    node.test = nodes.And(_through(_spend, weight), node.test, lineno=node.lineno)
            case nodes.Output():
                node.nodes = [_through(_kept, part) for part in node.nodes]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _through(_kept, node)
            case nodes.Concat():
                return _through(_joined, *node.nodes)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through(_copied, node)
            case nodes.Getitem() if not isinstance(node.arg, nodes.Const):
                node.arg = _through(_read, node.arg)
            case nodes.Compare(ops=[nodes.Operand(op="in" | "notin") as within]):
                node.expr = node.expr if _is_small(node.expr) else _through(_read, node.expr)
                within.expr = _through(_copied if _is_small(node.expr) else _read, within.expr)
            case nodes.Compare() if not all(_is_small(other.expr) for other in node.ops):
                node.expr = _through(_read, node.expr)
                for other in node.ops:
                    other.expr = _through(_read, other.expr)
        return node


def _is_small(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const) and len(str(node.value)) < 256
