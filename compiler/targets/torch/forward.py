"""The `forward` method of a compiled module, with or without units."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from symnet.trained_ops.library import Library

from ...ir.body import Transform, every_node
from ...ir.formula import Formula, Layout
from ...ir.graph import Graph, Node
from ...ir.masking import drop_guards
from ...ir.record import OPERATORS
from ...lower.passes.decomposition import decompose
from ...lower.passes.overflow_fallback import Region, with_regions
from ...lower.passes.sign_propagation import insert_signs
from ...lower.passes.weight_folding import fold_weights
from ...runtime import tensors
from ...runtime.arguments import COMPLEX_OF, MISSING, Signature
from ...runtime.user_functions import Invocation
from .code_writer import CodeWriter
from .in_place import steps
from .loops import Native, subroutine_call
from .region import RegionCall

# From this many entries on, one `unbind` costs less in the backward pass than a `select` for each.
_MANY_ENTRIES = 3
_FEW_INPUTS = 16
_MANY_RESULTS = 64
# From a module to another `forward`, if the present call needs one.
Detour = Callable[[Any], Callable[..., Any] | None]


@dataclass(frozen=True)
class Program:
    """A graph that is ready to run, and where its `forward` finds things on the module.

    Parameters are the attributes `parameter_keys` of `module.params`, and users' functions the attributes
    `function_keys` of `module.functions`. Units are children of `module.units` and `module.tuned`.
    """

    formula: Formula
    graph: Graph
    is_complex: bool
    parameter_keys: Sequence[str]
    function_keys: Sequence[str]
    # Whether the module has weights that a gradient may be wanted for.
    has_weights: bool = True
    # Whether rows in which a part leaves the floats' range are computed again, and whether the outputs are derivatives.
    checks_overflow: bool = False
    is_derivative: bool = False
    # What takes over the solvers that run long.
    native: Native | None = None
    # In a fused module that cannot be one kernel, what puts kernels into its regions. Then `native` takes every solver.
    with_kernels: Callable[[Graph, bool], Graph] | None = None
    # Once the graph has its overflow fallback: the same transform, for its solvers' derivatives.
    fallback: Transform | None = None


class _Fallback(NamedTuple):
    """What a `region` node carries. It reads its `parameters`, by slot, itself, so that they are not rounded first."""

    callee: RegionCall
    parameters: tuple[tuple[int, Node], ...]
    is_observed: bool


def as_regions(
    graph: Graph,
    *,
    is_derivative: bool = False,
    library: Library | None = None,
    code: Any = None,
    with_kernels: Callable[[Graph, bool], Graph] | None = None,
    is_observed: bool = False,
) -> Graph:
    """The graph with its overflow fallback, as `region` nodes, whose arithmetic a `library`'s units do, by `code`.

    Units that are `is_observed` by hooks are called with their sign nodes.
    """

    def as_units(graph: Graph) -> Graph:
        assert library is not None
        return insert_signs(decompose(graph, library)) if is_observed else decompose(graph, library)

    def call(graph: Graph, region: Region, operands: Sequence[Node]) -> Node:
        if library is None:
            callee = RegionCall(replace(region, with_kernels=with_kernels))
        else:
            callee = RegionCall(replace(region, graph=fold_weights(region.graph, library, {})), (as_units, code))
        if is_observed:
            # torch.compile could not build it.
            _ = callee.fallback.stepwise
        parameters = tuple((slot, node) for slot, node in enumerate(operands) if node.op == "parameter")
        others = tuple(node for node in operands if node.op != "parameter")
        return graph.add("region", others, _Fallback(callee, parameters, is_observed))

    return with_regions(graph, call, is_derivative=is_derivative)


def with_fallback(program: Program, library: Library | None = None, *, is_observed: bool = False) -> Program:
    """The program `as_regions`, if it checks for overflow."""
    if not program.checks_overflow:
        return program
    code = _ModuleCode(program, direct=not is_observed)
    transform = functools.partial(as_regions, library=library, code=code, is_observed=is_observed)
    graph = transform(program.graph, is_derivative=program.is_derivative, with_kernels=program.with_kernels)
    return replace(program, graph=graph, checks_overflow=False, fallback=None if is_observed else transform)


def _child(container: str, key: str) -> str:
    # Straight from the dicts: Module.__getattr__ costs as much as a small kernel.
    return f"self._modules[{container!r}]._modules[{key!r}]"


class _ModuleCode:
    def __init__(self, program: Program, *, direct: bool = False) -> None:
        self.program = program
        self.unit_method = ".forward" * direct
        self.entries_read: dict[tuple[Any, ...], set[int]] = defaultdict(set)
        regions = [node.attr for node in program.graph.ordered() if node.op == "region"]
        for node in (*program.graph.ordered(), *(node for region in regions for _, node in region.parameters)):
            if OPERATORS[node.op].reads_tensor and not node.args:
                for depth, position in enumerate(node.attr[1]):
                    self.entries_read[node.op, node.attr[0], node.attr[1][:depth]].add(position)

    def __call__(self, writer: CodeWriter, node: Node, args: list[str]) -> str:
        program, attr = self.program, node.attr
        if node.op == "unit":
            unit = writer.hoist(_child("tuned" if attr.tuned else "units", attr.name) + self.unit_method)
            return f"{unit}({', '.join(args)}{f', gain={attr.gain!r}' if attr.gain != 1 else ''})"
        if node.op == "region":
            for slot, leaf in attr.parameters:
                tensor = self._tensor(writer, "parameter", leaf.attr[0], rounded=False)
                args = [*args[:slot], self._entry(writer, leaf, tensor), *args[slot:]]
            callee = writer.refer(attr.callee) + (".observed" if attr.is_observed else ".call")
            first = "like if like is x0 else None" if program.formula.inputs else "None"
            operands, rows = "".join(f"{arg}, " for arg in args), f"{writer.refer(math.prod)}(batch)"
            return f"{callee}(self, like, {first}, ({operands}), {rows})"
        if node.op == "invoke":
            invocation = Invocation(program.formula.functions[attr[0]], attr[1], is_complex=program.is_complex)
            function = f"getattr(self.functions, {program.function_keys[attr[0]]!r})"
            return f"{writer.refer(invocation)}({function}, like, {', '.join(args)})"
        if node.op == "subroutine":
            read = {
                inner.attr: program.formula.slot(*inner.attr)
                for inner in every_node(attr.graph)
                if inner.op == "gather"
            }
            tables = {
                key: f"({self._tensor(writer, *key)}, {slot.name!r}, {len(slot.shape)})" for key, slot in read.items()
            }
            return subroutine_call(
                writer,
                node,
                args,
                self,
                "self",
                tables,
                has_weights=program.has_weights,
                native=program.native,
                takes_every_solver=bool(program.with_kernels),
                with_fallback=program.fallback,
            )
        if node.op == "gather":
            name = program.formula.slot(*attr).name
            return f"{writer.refer(tensors.gather)}({self._tensor(writer, *attr)}, {name!r}, {', '.join(args)})"
        return self._entry(writer, node, self._tensor(writer, node.op, attr[0]))

    def _entry(self, writer: CodeWriter, node: Node, tensor: str) -> str:
        slot, index = node.attr
        for depth, position in enumerate(index):
            axis = depth - len(index)
            if len(self.entries_read[node.op, slot, index[:depth]]) >= _MANY_ENTRIES:
                tensor = f"{writer.hoist(f'{tensor}.unbind({axis})')}[{int(position)}]"
            else:
                tensor = writer.hoist(f"{tensor}.select({axis}, {int(position)})")
        return tensor

    def _tensor(self, writer: CodeWriter, kind: str, slot: Any, *, rounded: bool = True) -> str:
        if kind == "input":
            return f"x{int(slot)}"
        if kind == "weight":
            return writer.hoist(f"{_child('tuned', slot)}.weights().to(like)")
        parameter = f"getattr(self._modules['params'], {self.program.parameter_keys[slot]!r})"
        _, name, shape, _ = self.program.formula.parameters[slot]
        return writer.hoist(
            f"{writer.refer(tensors.held)}({parameter}, {name!r}, {len(shape)}, like, batch, {rounded})"
        )


def _is_zero(entry: Node) -> bool:
    return all(map(_is_zero, entry.args)) if entry.op == "join" else entry.is_number(0)


def written_entries(entries: Sequence[Node]) -> Sequence[int]:
    """The places that a result needs filled. One that is mostly zeros, as a large Jacobian is, starts as zeros."""
    # The first is always among them, so that the result is not left with none.
    places = [place for place, entry in enumerate(entries) if not (place and _is_zero(entry))]
    return places if len(entries) > max(_MANY_RESULTS, 4 * len(places)) else range(len(entries))


def _among_zeros(values: torch.Tensor, places: Sequence[int], shape: tuple[int, ...]) -> torch.Tensor:
    batch, index = values.shape[:-1], torch.tensor(places, device=values.device)
    return values.new_zeros((*batch, math.prod(shape))).index_copy(-1, index, values).reshape((*batch, *shape))


def _result(writer: CodeWriter, layout: Layout, outputs: Sequence[Node], names: Sequence[str], given: set[Node]) -> str:
    if layout.kind == "scalar":
        output, name = outputs[layout.start], names[layout.start]
        output = output.args[0] if output.op == "apply_sign" else output
        # A region's result is what its own graph made it.
        is_from_region = output.op == "item" and output.args[0].op == "region"
        maker = output.args[0].attr.callee.region.graph.outputs[output.attr] if is_from_region else output
        copy = ".clone()" if OPERATORS[maker.op].may_alias or output in given else ""
        given.add(output)
        return f"{writer.refer(tensors.single)}({name}{copy}, batch, dtype)"
    if layout.shape is not None:
        shape, size = tuple(map(int, layout.shape)), math.prod(layout.shape)
        places = written_entries(outputs[layout.start : layout.start + size])
        stacking = f"{writer.refer(tensors.stacked)}([{', '.join(names[layout.start + place] for place in places)}]"
        if len(places) == size:
            return f"{stacking}, {shape}, like, batch, dtype)"
        return f"{writer.refer(_among_zeros)}({stacking}, ({len(places)},), like, batch, dtype), {places}, {shape})"
    parts = [_result(writer, part, outputs, names, given) for part in layout.parts]
    if layout.kind == "dict":
        return f"{{{', '.join(f'{writer.refer(key)}: {part}' for key, part in zip(layout.keys, parts, strict=True))}}}"
    return f"({', '.join(parts)},)" if layout.kind == "tuple" else f"[{', '.join(parts)}]"


def _need_nothing(writer: CodeWriter, inputs: Sequence[str]) -> str:
    """The commonest case of `Signature.prepare`, written out: its call and its loop cost as much as a small kernel."""

    def chain(form: str, relation: str = " is ") -> str:
        return relation.join(form.format(name) for name in inputs)

    tests = [
        f"not (extra or named) and {chain('type({})')} is {writer.refer(torch.Tensor)}",
        f"{chain('{}.dtype')} in {writer.refer(COMPLEX_OF)}",
        f"{chain('{}.layout', ' == ')} == {writer.refer(torch.strided)}",
        chain("{}.is_cpu", " and "),
        *[chain("{}.shape", " == ")] * (len(inputs) > 1),
    ]
    return " and ".join(tests)


def _method(writer: CodeWriter, program: Program, result: str, instead: Detour | None = None) -> Callable[..., Any]:
    inputs = [f"x{slot}" for slot in range(len(program.formula.inputs))]
    listed, missing = "".join(f"{name}, " for name in inputs), writer.refer(MISSING)
    signature = Signature(program.formula, is_complex=program.is_complex)
    opening = [f"({listed}), like, batch, dtype = {writer.refer(signature)}.prepare(self, ({listed}), extra, named)"]
    if 0 < len(inputs) <= _FEW_INPUTS and not (signature.widens or any(slot.shape for slot in program.formula.inputs)):
        opening = [
            f"if {_need_nothing(writer, inputs)}: like, batch, dtype = x0, x0.shape, None",
            f"else: {opening[0]}",
        ]
    if instead:
        opening.insert(0, f"if other := {writer.refer(instead)}(self): return other(self, {listed}*extra, **named)")
    return writer.function(
        "forward",
        f"self, {''.join(f'{name}={missing}, ' for name in inputs)}/, *extra, **named",
        opening,
        result,
    )


def build_forward(program: Program, instead: Detour | None = None) -> Callable[..., Any]:
    """With `instead`, units are called past their hooks, since the calls that need those go elsewhere."""
    program = with_fallback(program)
    writer = CodeWriter(_ModuleCode(program, direct=instead is not None))
    inputs = "".join(f"x{slot}, " for slot in range(len(program.formula.inputs)))
    call = f"{bool(program.has_weights)}, like, {inputs}"
    overwrites = inputs and "unit" not in program.graph.ops and not program.is_complex

    def arithmetic() -> str:
        return f"{writer.refer(steps)}({writer.eager()}, {call})"

    def body(graph: Graph) -> str:
        names = writer.write(graph, overwriting=arithmetic if overwrites else None)
        return _result(writer, program.formula.layout, graph.outputs, names, set())

    if "guard" in program.graph.ops:
        # Guards serve the backward pass alone, and can double the work of a branch.
        wanted = f"{writer.refer(tensors.may_need_gradients)}({call})"
        writer.return_early(body(drop_guards(program.graph)), f"not {wanted}")
    return _method(writer, program, body(program.graph), instead)


def build_trace(program: Program) -> Callable[..., Any]:
    """Like `forward`, but it gives the batch shape and the value of each node of `program.graph.ordered()`."""
    writer = CodeWriter(_ModuleCode(program))
    names = writer.write(program.graph, program.graph.ordered())
    return _method(writer, program, f"batch, [{', '.join(names)}]")
