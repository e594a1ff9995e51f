"""A formula with a function that C lacks: kernels for the steps before and after it, and tensor code between them.

It divides the regions of the overflow fallback, and those of their derivatives. So autograd, `torch.func` and the
fallback see what they see without it, and the kernels only have to give values and leave the CPU's flags raised.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...environment import float_flags
from ...environment.garbage_collection import collector_paused
from ...ir.attributes import Element
from ...ir.body import every_node
from ...ir.graph import Graph, Node, walk
from ...ir.record import OPERATORS, VARIADIC, define
from ..torch.code_writer import plain_function
from ..torch.forward import Program
from ..torch.overflow_fallback import narrowed
from .driver import Alarm, Column, LaunchPlan, LaunchPlans, Port, load_driver
from .forward import most_steps_for
from .kernel import Kernel
from .routine import NoKernel, Routine
from .special_steps import has_c_form
from .toolchain import BuildError

# Fewer steps than this gain nothing from a kernel. Each kernel takes a build, so their size and number are limited.
_FEWEST_STEPS, _MOST_STEPS, _MOST_KERNELS = 3, 250_000, 16


def _is_native(node: Node) -> bool:
    source = node.args[0] if node.op == "item" else node
    return source.op in ("sum", "product", "constant", "truth") or has_c_form(source)


def _is_native_solver(node: Node) -> bool:
    if node.op != "subroutine":
        return False
    steps = [step for step in every_node(*node.attr.graphs) if step.args]
    return all(has_c_form(step) or OPERATORS[step.op].is_structural for step in steps) and not any(
        step.op in ("gather", "invoke") for step in steps
    )


class _Stage:
    """`(*operands) -> results` for a graph that C can compute, whose leaves carry their slots."""

    def __init__(self, graph: Graph, arity: int, alarms: Alarm) -> None:
        self._graph, self._arity, self._alarms = graph, arity, alarms
        self._plans = functools.cache(self._build)
        self._shapes = functools.lru_cache(64)(self._own_shapes)

    @collector_paused()
    def _build(self, width: int) -> LaunchPlans:
        def as_column(graph: Graph, node: Node, _: Any) -> Node | None:
            return graph.add("input", (), Column(node.attr.slot, ())) if node.op == "input" else None

        writes = tuple(Column(result, ()) for result in range(len(self._graph.outputs)))
        routine = Routine(self._graph.rewrite(as_column), (Port(()),) * self._arity, (Port(()),) * len(writes), writes)
        try:
            encoded = Kernel(routine, width, _MOST_STEPS).build()
        except (BuildError, NoKernel):
            return ()
        return (LaunchPlan(encoded, recompute=lambda *_: float_flags.set_flags(float_flags.ANY), alarms=self._alarms),)

    def _own_shapes(self, shapes: Sequence[torch.Size]) -> list[torch.Size]:
        """The shape that tensor code would give each result."""
        found: dict[Node, torch.Size] = {}
        broadcast = functools.cache(torch.broadcast_shapes)
        for node in self._graph.ordered():
            found[node] = (
                shapes[node.attr.slot] if node.op == "input" else broadcast(*(found[arg] for arg in node.args))
            )
        return [found[output] for output in self._graph.outputs]

    @functools.cached_property
    def _tensor_code(self) -> Any:
        return plain_function(self._graph, self._arity)

    def __call__(self, *operands: Tensor) -> Sequence[Tensor]:
        # A launch clears the flags.
        earlier = float_flags.raised(float_flags.ANY)
        with torch.no_grad():
            results = load_driver().launch(self._plans(operands[0].element_size()), operands)
        if not results:
            # Its functions do not set the flags.
            results, earlier = self._tensor_code(operands[0], *operands), float_flags.ANY
        elif len(results) > 1:
            # What depends on parameters alone must not make the next function run once for each row.
            shapes = self._shapes(tuple([operand.shape for operand in operands]))
            results = [_narrowed(result, shape) for result, shape in zip(results, shapes, strict=True)]
        float_flags.set_flags(earlier)
        return results  # type: ignore[no-any-return]


def _narrowed(whole: Tensor, shape: torch.Size) -> Tensor:
    return whole if whole.shape == shape else narrowed(whole, shape).clone()


def _closed(tips: Sequence[Node], steps: Sequence[Node], operands: Sequence[Node]) -> Graph:
    closed = Graph()
    copies = {node: closed.add("input", (), Element(slot)) for slot, node in enumerate(operands)}
    for node in steps:
        copies[node] = closed.rebuild(node, tuple(copies[arg] for arg in node.args))
    closed.outputs = tuple(copies[node] for node in tips)
    return closed


def in_stages(graph: Graph, is_derivative: bool) -> Graph:
    """`graph` with a `stage` node for the arguments of the other nodes at each depth, and one for the outputs."""
    depths: dict[Node, int] = {}
    others: dict[int, list[Node]] = defaultdict(list)
    for node in graph.ordered():
        depths[node] = max((depths[arg] for arg in node.args), default=0)
        if not _is_native(node):
            depths[node] += 1
            others[depths[node]].append(node)
    alarms = Alarm.OUT_OF_RANGE | Alarm.INVALID if is_derivative else Alarm.OUT_OF_RANGE
    new, copies, stages = Graph(), dict[Node, Node](), list[_Stage]()
    # What a kernel may read. Any other step that two stages need is computed in both.
    readable: set[Node] = set()

    def compute(wanted: Sequence[Node]) -> None:
        tips = [node for node in dict.fromkeys(wanted) if node.args and node not in copies]
        steps = walk(tips, readable) if len(stages) < _MOST_KERNELS else []
        operands = list(dict.fromkeys(arg for node in steps for arg in node.args if arg in readable))
        if operands and sum(max(len(node.args) - 1, 1) for node in steps if node.args) >= _FEWEST_STEPS:
            stages.append(_Stage(_closed(tips, steps, operands), len(operands), alarms))
            call = new.add("stage", tuple(copies[node] for node in operands), stages[-1])
            copies.update({node: new.add("item", (call,), position) for position, node in enumerate(tips)})
            readable.update(tips)
        for node in walk(wanted, copies):
            copies[node] = new.rebuild(node, tuple(copies[arg] for arg in node.args))

    for _, nodes in sorted(others.items()):
        compute([arg for node in nodes for arg in node.args])
        copies.update({node: new.rebuild(node, tuple(copies[arg] for arg in node.args)) for node in nodes})
        readable.update(nodes)
    compute(graph.outputs)
    new.outputs = tuple(copies[output] for output in graph.outputs)
    return new


def staged_program(program: Program, *, insists: bool) -> Program | None:
    """None if it would have no kernel. Raises BuildError without the driver. Each kernel is built when first run."""
    nodes = program.graph.ordered()
    if len(nodes) > most_steps_for(program, insists=insists):
        return None
    has_stage = program.checks_overflow and "stage" in in_stages(program.graph, False).ops
    if not (has_stage or any(map(_is_native_solver, nodes))):
        return None
    load_driver()
    return dataclasses.replace(program, with_kernels=in_stages)


define(
    "stage",
    arity=VARIADIC,
    attribute=_Stage,
    kernel=lambda *args: args[-1](*args[:-1]),
    several_results=True,
    is_structural=True,
)
