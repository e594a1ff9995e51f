"""A model that holds differential equations. It runs on the bytecode interpreter, so no C is compiled for it.

The rows that share an integration are a track. Each of the interpreter's lanes follows one track through time, for one
point, and in a Jacobian for one parameter.
"""

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from symnet.compiler.ir.attributes import Element
from symnet.compiler.ir.graph import Graph, Node, walk
from symnet.compiler.solvers.ode.directional import along, spans
from symnet.compiler.solvers.ode.system import Effort
from symnet.compiler.targets.bytecode.assembly import Program
from symnet.compiler.targets.bytecode.cache import program_for
from symnet.compiler.targets.bytecode.machine import LANES, prepare, run
from symnet.compiler.targets.c.routine import NoKernel
from symnet.compiler.targets.c.toolchain import BuildError
from symnet.errors import UnsupportedError
from symnet.fitting.graph_model import GraphModel, Programs, kept_for
from symnet.fitting.model import Inputs
from symnet.fitting.parameters import Unknown
from symnet.fitting.samples import Array
from symnet.module import Net
from symnet.statistics.least_squares import Factors, decompose

# The equations' own settings.
FULL_EFFORT = Effort(rtol=0.0, floor=0.0, max_steps=math.inf)
# Enough to find a minimum. A decay is followed only to a share of its peak, since a rate that is far too high would
# take it much further.
_ROUGH_EFFORT = Effort(rtol=1e-5, floor=1e-9, max_steps=2000)
_STEPS_PER_DOSE = 10
# As a share of the relative tolerance.
_FINE_FLOOR = 1e-4


def _is_beyond_range(node: Node) -> bool:
    """SymPy writes exp(-(t - 1900.0)/2) with such a factor."""
    is_number = node.op == "constant" or (node.op == "number" and node.attr.is_Number)
    return bool(
        is_number and (0 < abs(node.attr) < sys.float_info.min or sys.float_info.max < abs(node.attr) < math.inf)
    )


class Bytecode:
    """The programs for one formula, choice of parameters and set of weights.

    Their arguments are the `inputs`, the `parameters`, an `Effort`, and for `derivatives` a direction.
    """

    def __init__(self, net: Net, trained: Sequence[int]) -> None:
        formula, self._units = net.compiled.formula.graph, net.units.snapshot()
        self.inputs: list[Element] = [node.attr for node in formula.ordered() if node.op == "input"]
        self.parameters = [Element(slot) for slot in trained]
        read = (node.attr for node in formula.ordered() if node.op == "parameter")
        self.parameters += [element for element in read if element.slot not in trained]
        places = {("input", element): place for place, element in enumerate(self.inputs)}
        places |= {("parameter", element): place for place, element in enumerate(self.parameters, len(places))}

        def as_argument(graph: Graph, node: Node, _: Any) -> Node | None:
            return graph.add("argument", (), places[node.op, node.attr]) if node.op in ("input", "parameter") else None

        self._graph, self._size = formula.rewrite(as_argument), len(trained)
        self._effort = tuple(range(len(places), len(places) + len(Effort._fields)))
        self._arguments = self._effort[-1] + 1
        solvers = [node for node in self._graph.ordered() if node.op == "ode"]
        conditions = walk(arg for node in solvers for arg in node.args[1:])
        # The inputs in which the rows of a track agree.
        self.conditions = [node.attr for node in conditions if node.op == "argument" and node.attr < len(self.inputs)]
        # For each fitted parameter, whether the equations themselves read it, and not only their initial values.
        in_equations = set(walk(arg for node in solvers for arg in node.attr.split(node.args)[1]))
        rates = {node.attr - len(self.inputs) for node in in_equations if node.op == "argument"}
        self.is_rate = np.isin(np.arange(self._size), list(rates))
        self.doses = max(sum(node.attr.options[0][2]) for node in solvers)
        if any(map(_is_beyond_range, formula.ordered())):
            raise NoKernel("a constant that needs the overflow fallback")
        self.values = self._program(along, (self._effort, {}), self._arguments)
        self.spans = self._program(spans, (), self._arguments)

    def _program(self, transform: Callable[..., Graph], options: tuple[Any, ...], arguments: int) -> Program:
        return prepare(program_for(transform, self._graph, options, arguments, self._units))

    @functools.cached_property
    def derivatives(self) -> Program | None:
        """None if the formula has no derivative by some parameter."""
        direction = {len(self.inputs) + j: self._arguments + j for j in range(self._size)}
        try:
            return self._program(along, (self._effort, direction), self._arguments + self._size)
        except (UnsupportedError, NoKernel):
            return None

    @staticmethod
    def of(net: Net, trained: Sequence[int]) -> "Bytecode | None":
        """None for a formula that the interpreter cannot run."""

        def make() -> Bytecode | None:
            try:
                return Bytecode(net, trained)
            except (NoKernel, BuildError):
                return None

        return kept_for(net, (Bytecode, tuple(trained)), make)


class _Tracks(NamedTuple):
    """`table` has the inputs of one data set, or of one for each point. `order` lists its rows, track by track."""

    table: Array
    order: Array
    firsts: Array
    counts: Array
    durations: Array


class OdeModel(GraphModel):
    """It solves its equations with `effort`, whose `max_steps` may have an entry for each point."""

    def __init__(self, net: Net, unknowns: list[Unknown], is_complex: bool, complex_inputs: Sequence[bool]) -> None:
        super().__init__(net, unknowns, is_complex, complex_inputs)
        self.effort, self.has_cheap_jacobian = FULL_EFFORT, False
        # For each point of the last call of `values`, the most steps that the solver took in any row.
        self.last_steps = np.zeros(0)
        # The same for a point that suits the data, solved roughly, once one is known.
        self.usual_steps = 0.0
        self._last_tracks: tuple[Inputs, _Tracks] | None = None

    @staticmethod
    def suits(net: Net, unknowns: Sequence[Unknown]) -> bool:
        compiled = net.compiled
        return (
            "ode" in (node.op for node in compiled.formula.graph.ordered())
            and GraphModel.suits(net, unknowns)
            and net.domain == "real"
            and compiled.settings.rewrite
            and compiled.exact
            and net.units.exact
            and Bytecode.of(net, [unknown.slot or 0 for unknown in unknowns]) is not None
        )

    @functools.cached_property
    def bytecode(self) -> Bytecode:
        found = Bytecode.of(self.net, self._slots)
        if found is None:
            raise BuildError("this fit was made with a C compiler, and there is none here. Install one, or fit again")
        return found

    @functools.cached_property
    def programs(self) -> Programs:
        return Programs.of(self.net, self._slots, self._complex_inputs, shows_structure_only=True)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_last_tracks": None}
        return {name: value for name, value in state.items() if name != "bytecode"}

    def __copy__(self) -> "OdeModel":
        other = OdeModel.__new__(OdeModel)
        vars(other).update(vars(self))
        return other

    @property
    def rough_effort(self) -> Effort:
        more_steps = _STEPS_PER_DOSE * self.bytecode.doses + 3 * self.usual_steps
        return _ROUGH_EFFORT._replace(max_steps=_ROUGH_EFFORT.max_steps + more_steps)

    @property
    def fine_effort(self) -> Effort:
        """The present one, but without following each decay to the smallest float, which takes many steps."""
        return self.effort._replace(floor=_FINE_FLOOR * self.precision)

    def limited(self, times: float = 2) -> contextlib.AbstractContextManager[None]:
        return self.using(self.effort._replace(max_steps=times * (self.last_steps.max(initial=0) + 500)))

    def cost_of_jacobian(self, inputs: Inputs) -> float:
        """About how many words of code the interpreter runs for one, at the `usual_steps`."""
        lanes = self.size * len(self._tracks(self._by_point(self.start[None]), inputs).firsts)
        return float(lanes / LANES * self.usual_steps * len(self.bytecode.values.code))

    @contextlib.contextmanager
    def using(self, effort: Effort) -> Iterator[None]:
        usual, self.effort = self.effort, effort
        try:
            yield
        finally:
            self.effort = usual

    def with_loose_tolerance(self) -> "OdeModel":
        loose = copy.copy(self)
        loose.effort = self.rough_effort
        return loose

    def _by_point(self, points: Array) -> Array:
        """The parameters and the effort."""
        elements = self.bytecode.parameters
        table = np.empty((len(points), len(elements) + len(self.effort)))
        table[:, : self.size] = points
        fixed = (self.constants[slot][entry].item() for slot, entry in elements[self.size :])
        for column, value in enumerate((*fixed, *self.effort), self.size):
            table[:, column] = value
        return table

    def durations(self, point: Array, inputs: Inputs) -> Array:
        """For each row of the only data set, the time from the start of its integration."""
        return self._tracks(self._by_point(point[None]), inputs).durations

    def _tracks(self, by_point: Array, inputs: Inputs) -> _Tracks:
        if (last := self._last_tracks) and last[0] is inputs:
            return last[1]
        code, sets = self.bytecode, max(map(len, inputs.columns), default=1)
        table: Array = np.empty((sets, inputs.rows, len(code.inputs)))
        for column, (slot, entry) in enumerate(code.inputs):
            table[..., column] = inputs.columns[slot][(..., *entry)]
        table, numbers = table.reshape(sets * inputs.rows, len(code.inputs)), np.arange(sets * inputs.rows)
        lanes = np.column_stack([numbers[:: inputs.rows], np.full(sets, inputs.rows), np.zeros(sets, int)])
        run(code.spans, table, by_point[:sets], lanes, numbers, lengths := np.empty(len(table)))
        # A hash of the conditions. If two collide, their rows only take longer.
        factors = np.random.default_rng(0).integers(2**63, size=len(code.conditions), dtype=np.uint64) | np.uint64(1)
        bits = table[:, code.conditions].view(np.uint64)
        keys = ((bits ^ (bits >> np.uint64(32))) * factors).sum(1, np.uint64) + (lengths < 0)
        order = np.lexsort((abs(lengths), keys, numbers // inputs.rows))
        is_first = (numbers % inputs.rows == 0) | (keys[order] != np.roll(keys[order], 1))
        firsts = np.flatnonzero(is_first)
        self._last_tracks = inputs, _Tracks(table, order, firsts, np.diff(firsts, append=len(order)), abs(lengths))
        return self._last_tracks[1]

    def _run(self, program: Program, points: Array, inputs: Inputs, directions: Array) -> Array:
        """The program's outputs as (points, directions, outputs, rows). `directions` is (points, directions, size)."""
        (count, width, _), rows, by_point = directions.shape, inputs.rows, self._by_point(points)
        results = np.empty((count, width, rows, len(program.outputs)))
        if results.size:
            table, order, firsts, counts, _ = self._tracks(by_point, inputs)
            if len(table) == rows:
                point, track = np.divmod(np.arange(count * len(firsts)), len(firsts))
            else:
                point, track = firsts // rows, np.arange(len(firsts))
            # Lanes run side by side until the longest is done.
            by_length = np.argsort(-counts[track], kind="stable").repeat(width)
            point, track, direction = point[by_length], track[by_length], np.arange(len(by_length)) % width
            offsets = (point * width + direction - firsts[track] // rows) * rows
            lanes = np.column_stack([firsts[track], counts[track], offsets])
            by_lane = np.hstack([by_point[point], directions[point, direction]])
            run(program, table, by_lane, lanes, order, results)
        self.evaluations += count
        return results.transpose(0, 1, 3, 2)

    def _flat(self, values: Array) -> Array:
        """(..., outputs, rows) in the order of a model's values. A complex target gets imaginary parts of 0."""
        values = np.stack([values, np.zeros_like(values)], -2) if self.is_complex else values
        return values.reshape(*values.shape[: -2 - self.is_complex], self.outputs * values.shape[-1])

    def _solve(self, points: Array, inputs: Inputs) -> Array:
        """The outputs, the solver's status and its steps, as (points, those, rows)."""
        return self._run(self.bytecode.values, points, inputs, np.empty((len(points), 1, 0)))[:, 0]

    def failures(self, point: Array, inputs: Inputs) -> Array:
        """For each row, the solver's status, which is 0 for success."""
        return np.asarray(self._solve(point[None], inputs)[0, -2], int)

    def values(self, points: Array, inputs: Inputs) -> Array:
        results = self._solve(points, inputs)
        self.last_steps = results[:, -1].max(1, initial=0)
        return self._flat(results[:, :-2])

    def _differentiate(self, program: Program, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        # A derivative times its parameter has the units of the states, and so can take their tolerance. At the end, a
        # parameter that is near 0 by chance is given the size of its start.
        usual = np.where(self.start == 0, 1, abs(self.start))
        sizes = np.where(points, abs(points), usual) if self.effort.rtol else np.maximum(abs(points), usual)
        results = self._run(program, points, inputs, sizes[..., None] * np.eye(self.size))
        slopes, values = np.split(results[:, :, :-2], 2, axis=2)
        return self._flat(values[:, 0]), self._flat(slopes) / sizes[..., None]

    def _linearise(self, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        if not self.size or self.by_differences.all() or (program := self.bytecode.derivatives) is None:
            self._take_differences()
            values = self.values(points, inputs)
            return values, np.zeros((len(points), self.size, values.shape[1]))
        if self.effort.floor:
            values, jacobian = self._differentiate(program, points, inputs)
            # It may be only a derivative that has failed.
            return values if np.isfinite(values).all() else self.values(points, inputs), jacobian
        # Whether the floor matters shows in the values.
        values = self.values(points, inputs)
        with self.using(self.fine_effort):
            near, jacobian = self._differentiate(program, points, inputs)
        if (abs(near - values) > 1000 * self.precision * abs(values)).any():
            jacobian = self._differentiate(program, points, inputs)[1]
        return values, jacobian

    def decompose(self, jacobian: Array) -> Factors:
        # Each column has the errors of an integration of its own.
        return decompose(jacobian, by_differences=True)
