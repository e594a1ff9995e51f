"""The code for subroutines and the loops in them: a Python function for each closed graph."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ...ir.body import Transform
from ...ir.graph import Graph, Node
from ...ir.masking import drop_guards
from ...ir.record import OPERATORS
from ...ir.subroutine import Subroutine
from ...runtime.loops import Frame, Function, TensorLoop, call_subroutine, solve
from .code_writer import CodeWriter

External: TypeAlias = Callable[[CodeWriter, Node, list[str]], str]
# From a closed graph to `(module, like, *arguments) -> its results`, or None if it cannot take that call.
Native: TypeAlias = Callable[[Graph], Callable[..., Sequence[Tensor] | None]]


class _Context(NamedTuple):
    external: External
    has_weights: bool
    native: Native | None
    takes_every_solver: bool
    # It gives a solver's derivatives their overflow fallback.
    with_fallback: Transform | None


def _function(graph: Graph, arity: int, context: _Context) -> Function:
    def inside(writer: CodeWriter, node: Node, args: list[str]) -> str:
        attr, listed = node.attr, ", ".join(("frame", *args))
        if node.op == "argument":
            return f"a{int(attr)}"
        if node.op == "region":
            return f"{writer.refer(attr.callee)}.call(self, like, None, [{', '.join(args)}], 0)"
        if node.op == "truth":
            return f"like.new_full((), {bool(attr)}, dtype=torch.bool)"
        if node.op == "gather":
            return f"frame.gather({writer.refer(attr)}, {', '.join(args)})"
        if node.op == "subroutine":
            return f"{writer.refer(solve)}({writer.refer(_Code(attr, context))}, {listed})"
        if node.op == "loop":
            body, merge = (part and _body(part.graph, part.arity, context) for part in (attr.body, attr.merge))
            return f"{writer.refer(TensorLoop(body, attr.carried, merge, attr.resumes))}({listed})"
        return context.external(writer, node, args)

    writer = CodeWriter(inside)
    result = f"({''.join(f'{name}, ' for name in writer.write(graph))})"
    parameters = "".join(f", a{position}" for position in range(arity))
    return writer.function("body", f"frame{parameters}", ["self, like = frame.module, frame.like"], result)


def _body(graph: Graph, arity: int, context: _Context) -> Function:
    """Autograd enters a body only for the sake of weights that it reads. Without any, it needs no guards."""
    return _function(graph if context.has_weights else drop_guards(graph), arity, context)


class _Code:
    def __init__(self, subroutine: Subroutine, context: _Context) -> None:
        self._subroutine, self._context = subroutine, context
        native = context.native if context.takes_every_solver or OPERATORS[subroutine.op].runs_long else None
        self._native = native and native(subroutine.graph)
        self._derivatives: dict[Any, tuple[Function, list[tuple[int, int]]]] = {}

    @functools.cached_property
    def _on_tensors(self) -> Function:
        return _body(self._subroutine.graph, len(self._subroutine.constants), self._context)

    def value(self, frame: Frame, *args: Tensor) -> Sequence[Tensor]:
        results = self._native(frame.module, frame.like, *args) if self._native else None
        return results or self._on_tensors(frame, *args)

    def derivatives(
        self, positions: tuple[int, ...], results: tuple[int, ...]
    ) -> tuple[Function, list[tuple[int, int]]]:
        if (positions, results) not in self._derivatives:
            subroutine = self._subroutine
            # A copy, since its outputs are changed.
            graph = subroutine.derivatives(positions).rewrite(lambda *_: None)
            derivatives = zip(itertools.product(positions, range(subroutine.results)), graph.outputs, strict=True)
            wanted = {
                pair: derivative
                for pair, derivative in derivatives
                if pair[1] in results and not derivative.is_number(0)
            }
            graph.outputs = tuple(wanted.values())
            graph = self._context.with_fallback(graph) if self._context.with_fallback else graph
            arity = len(subroutine.constants) + subroutine.results
            self._derivatives[positions, results] = _function(graph, arity, self._context), list(wanted)
        return self._derivatives[positions, results]


def subroutine_call(
    writer: CodeWriter,
    node: Node,
    args: list[str],
    external: External,
    module: str = "None",
    tables: Mapping[Any, str] | None = None,
    *,
    has_weights: bool = False,
    native: Native | None = None,
    takes_every_solver: bool = False,
    with_fallback: Transform | None = None,
) -> str:
    """The code for a `subroutine` node. `external` writes its calls of units and functions, which find `module`
    as `self`. `tables` has, for each table that it gathers from, the code of `(tensor, name, rank)`."""
    listed = ", ".join(f"{writer.refer(key)}: {code}" for key, code in (tables or {}).items())
    context = _Context(external, has_weights or bool(tables), native, takes_every_solver, with_fallback)
    code = writer.refer(_Code(node.attr, context))
    return f"{writer.refer(call_subroutine)}({code}, {module}, like, {{{listed}}}, {', '.join(args)})"
