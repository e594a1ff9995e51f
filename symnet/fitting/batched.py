"""Levenberg-Marquardt for many small problems at once: in C where that pays and can be built, or else in NumPy."""

import array
import ctypes
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from symnet.compiler.ir.body import every_node
from symnet.compiler.targets.c.cache import load
from symnet.compiler.targets.c.kernel import Kernel
from symnet.compiler.targets.c.routine import NoKernel, routine_of
from symnet.compiler.targets.c.toolchain import BuildError
from symnet.compiler.targets.torch.forward import Program
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.ode_descent import Descent, parts_of
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.parameters import Box
from symnet.fitting.problems import Problems
from symnet.fitting.samples import Array
from symnet.statistics.levenberg_marquardt import HEADER, Solution, Status, levenberg_marquardt

# Added to a status if derivatives that were not finite have been taken as 0.
_ZEROED = 8
_MOST_KERNEL_STEPS = 5000
# Values in the Jacobians of one call, which Ctrl-C cannot interrupt.
_VALUES_PER_CALL = 200_000
_POINTERS = "sources data strides target weights which lower upper linear x cost normal status steps"
# Work is counted in entries of Jacobians. This much takes torch about as long as building a kernel.
_WORTH_A_BUILD = 1e7
_WORK_OF_A_CALL, _USUAL_STEPS = 30_000, 15
_VALUES_PER_CHUNK = 500_000


class _Job(ctypes.Structure):
    """batched.c's `job`."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("lanes", "scratch", "reads", "size", "outputs", "rows", "max_steps")),
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        ("tolerance", ctypes.c_double),
    )


class NativeSolver:
    """Raises NoKernel for a formula that C cannot compute, and BuildError where there is no compiler."""

    def __init__(self, program: Program) -> None:
        routine, self._held = routine_of(program)
        if routine.tables:
            raise NoKernel("gather")
        # Outside the driver, rows would not share their steps, nor Ctrl-C end them.
        if any(node.op == "loop" and node.attr.resumes for node in every_node(routine.graph)):
            raise NoKernel("a differential equation")
        kernel = Kernel(routine, 8, _MOST_KERNEL_STEPS)
        self._reads, self._inputs = kernel.reads, len(program.formula.inputs)
        self._address, _, self._lanes, self._scratch = array.array("q", kernel.build()[:32])
        source = HEADER.read_text("utf-8") + Path(__file__).with_name("batched.c").read_text("utf-8")
        # A call through CFUNCTYPE releases the GIL.
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Job), ctypes.c_int64, ctypes.c_int64)
        self._solve = ctypes.cast(load(source).solve, signature)

    def _columns(self, problems: Problems, model: GraphModel) -> tuple[list[int], list[Array]]:
        """For each column that the kernel reads, the number of its parameter or -1, and its values."""
        sources, columns = [], []
        for port, entry, imaginary in ((read.port, read.entry, read.imaginary) for read in self._reads):
            slot = None if port < self._inputs else self._held[port - self._inputs][1]
            is_trained = slot in model.programs.trained and not imaginary
            sources.append(model.programs.trained.index(slot) if is_trained else -1)
            if slot in model.programs.trained:
                columns.append(np.zeros(1))
                continue
            index: Any = (..., *entry)
            values = (problems.inputs.columns[port] if slot is None else model.constants[slot].numpy())[index]
            columns.append(np.ascontiguousarray(values.imag if imaginary else values.real))
        return sources, columns

    def solve(
        self, problems: Problems, starts: Array, which: Array, box: Box, max_steps: int, tolerance: float, linear: Any
    ) -> Solution:
        model, (count, size), rows = problems.model, starts.shape, problems.inputs.rows
        assert isinstance(model, GraphModel)
        sources, columns = self._columns(problems, model)
        found = Solution(
            np.array(starts, float, order="C"),
            np.empty(count),
            np.empty((count, size, size)),
            *np.empty((2, count), np.int64),
        )
        floats = {"target": problems.target, "weights": problems.weights, "linear": linear}
        if not box.is_open:
            floats |= {
                "lower": np.broadcast_to(box.low, starts.shape),
                "upper": np.broadcast_to(box.high, starts.shape),
            }
        integers = {
            "sources": sources,
            "data": [column.ctypes.data for column in columns],
            "strides": [rows * (column.ndim == 2) for column in columns],
            "which": np.broadcast_to(which, count),
        }
        arrays = {name: np.ascontiguousarray(values, float) for name, values in floats.items() if values is not None}
        arrays |= {name: np.ascontiguousarray(values, np.int64) for name, values in integers.items()} | found._asdict()
        sizes = (self._lanes, self._scratch, len(sources), size, model.outputs, rows, max_steps)
        job = _Job(self._address, *sizes, tolerance=tolerance, **{name: a.ctypes.data for name, a in arrays.items()})

        length = max(1, _VALUES_PER_CALL // (rows * model.outputs * (size + 1)))
        firsts = range(0, count, length)

        def run(first: int) -> None:
            if not self._solve(job, first, min(first + length, count)):
                raise MemoryError("no memory for a fit's Jacobian")

        if (threads := min(torch.get_num_threads(), len(firsts))) > 1:
            # On an interrupt, `map` cancels the calls that have not begun.
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(run, firsts))
        else:
            for first in firsts:
                run(first)
        model.evaluations += count + int(found.steps.sum())
        return found


def _width(problems: Problems) -> int:
    return int(problems.target.shape[1] * (problems.model.size + 1))


def chunks(problems: Problems, count: int, copies: int = 1) -> Iterator[slice]:
    """Parts of `count` points whose Jacobians stay small, even in so many `copies`."""
    length = max(1, _VALUES_PER_CHUNK // (_width(problems) * copies))
    return (slice(first, first + length) for first in range(0, count, length))


def native_solver(problems: Problems, count: int, steps: int = _USUAL_STEPS) -> NativeSolver | None:
    """The solver in C, once the formula's work so far and that of `count` more problems repay building it."""
    model = problems.model
    if not (isinstance(model, GraphModel) and problems.is_bare and not model.by_differences.any()):
        return None
    programs = model.programs
    if model.is_complex != (model.net.domain == "complex") or isinstance(model, OdeModel):
        return None
    if programs.native is None:
        programs.work += steps * (_WORK_OF_A_CALL + count * _width(problems))
        if programs.work >= _WORTH_A_BUILD:
            try:
                programs.native = NativeSolver(programs.jacobian_program)
            except (NoKernel, BuildError):
                programs.native = False
    return programs.native or None


def solve(
    problems: Problems,
    starts: Array,
    which: Array,
    box: Box,
    *,
    max_steps: int = 200,
    tolerance: float = 1e-13,
    zero_bad_derivatives: bool = False,
) -> Solution:
    """Levenberg-Marquardt from each start, on the data set that `which` gives. A cost that is NaN becomes infinite.

    `zero_bad_derivatives` accepts minima that were found with 0 in the place of derivatives that are not finite.
    """
    which = np.broadcast_to(which, len(starts))
    if isinstance(model := problems.formula_model, OdeModel) and len(starts):
        return Descent(model, parts_of(problems, which), starts, box).run(max_steps)
    # A solver's errors hide any smaller gain.
    tolerance = max(tolerance, model.precision)
    if solver := native_solver(problems, len(starts)):
        found = solver.solve(problems, starts, which, box, max_steps, tolerance, None)
        left = np.flatnonzero((found.status >= _ZEROED) & (not zero_bad_derivatives))
        found.status[:] %= _ZEROED
    else:
        count, size = starts.shape
        found = Solution(starts.copy(), np.empty(count), np.empty((count, size, size)), *np.zeros((2, count), int))
        left = np.arange(count)
    for part in chunks(problems, len(left)):
        k = left[part]
        low, high = (side[k] if side.ndim > 1 else side for side in box)
        residuals, jacobian = _callbacks(problems, which[k])
        solved = levenberg_marquardt(
            residuals, jacobian, found.x[k], lower=low, upper=high, max_steps=max_steps, tolerance=tolerance
        )
        for whole, values in zip(found, solved, strict=True):
            whole[k] = values
    found.cost[np.isnan(found.cost)] = math.inf
    found.status[np.isinf(found.cost)] = Status.NOT_FINITE
    return found


def _callbacks(problems: Problems, which: Array) -> tuple[Callable[..., Array], Callable[..., Array]]:
    return (
        lambda points, k: problems.evaluate(points, which[k])[1],
        lambda points, k: problems.evaluate(points, which[k], True)[2].transpose(0, 2, 1),
    )


def solve_linear(problems: Problems, points: Array, which: Array, box: Box) -> tuple[Array, Array]:
    """The points with the best values of the parameters that enter linearly, and their costs."""
    which, linear = np.broadcast_to(which, len(points)), problems.plain.linear & (box.low < box.high)
    if solver := native_solver(problems, len(points), 2):
        points, cost = solver.solve(problems, points, which, box, 0, 0, linear)[:2]
        return points, np.where(np.isnan(cost), math.inf, cost)
    # From 0, so that a start on the wrong scale costs no digits.
    points, cost = np.where(linear, 0, points), np.empty(len(points))
    for part in chunks(problems, len(points)):
        if linear.any():
            _, residuals, jacobian = problems.plain.evaluate(points[part], which[part], True)
            design = jacobian[:, linear]
            inverse = invert(design @ design.transpose(0, 2, 1))[0]
            points[part, linear] = -(inverse @ (design @ residuals[..., None]))[..., 0]
        points[part] = np.clip(points[part], *box)
        cost[part] = problems.cost(points[part], which[part])
    return points, cost


def invert(normal: Array) -> tuple[Array, Array]:
    """Inverses of many small matrices JᵀJ, and each one's least pivot once its diagonal is scaled to 1.

    A parameter that depends on earlier ones is left out, with a row and a column of zeros. LAPACK would fail on
    the whole batch for it.
    """
    scale = np.einsum("kii->ik", normal)
    scale = np.where(scale > 0, scale, math.inf) ** -0.5
    matrix, least = np.ascontiguousarray(normal.transpose(1, 2, 0)) * scale * scale[:, None], np.ones(len(normal))
    # The sweep operator, which turns a matrix into minus its inverse.
    for j in range(len(matrix)):
        row = matrix[j].copy()
        least = np.minimum(least, row[j])
        reciprocal = 1 / np.where(row[j] > 1e-13, row[j], math.inf)
        matrix -= row[:, None] * (row * reciprocal)
        matrix[j] = matrix[:, j] = row * reciprocal
        matrix[j, j] = -reciprocal
    return (matrix * -scale * scale[:, None]).transpose(2, 0, 1), least
