"""The solver's arithmetic is written as formula graphs, and compiled with no rewriting, so each rounding stays put."""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from fractions import Fraction

import sympy
import torch
from torch import Tensor

from symnet.compiler.compiled import Compiled
from symnet.compiler.ir.attributes import Element
from symnet.compiler.ir.formula import Formula, Layout, Slot
from symnet.compiler.ir.graph import Graph, Node
from symnet.compiler.lower.pipeline import Settings
from symnet.compiler.runtime.containers import Functions, Parameters
from symnet.module import Net
from symnet.trained_ops.library import load_library

Recipe = Callable[..., Sequence[Sequence[Node]]]

BACKEND = "auto"
# Tensor code is fastest while its temporaries stay in the processor's cache.
_ROWS_PER_CALL = 16384


def sqrt(x: Node) -> Node:
    return x ** Fraction(1, 2)


def signed_as(x: Node, other: Node) -> Node:
    """`x`, negated where `other` is negative."""
    return (other < 0).select(-x, x)


def all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.and_, conditions)


def horner(coefficients: Sequence[Node], x: Node) -> Node:
    """The polynomial's value, its coefficients given highest degree first."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def derivative(coefficients: Sequence[Node]) -> list[list[Node]]:
    """A recipe for the coefficients of the polynomial's derivative."""
    degree = len(coefficients) - 1
    return [[(degree - place) * coefficient for place, coefficient in enumerate(coefficients[:-1])]]


@functools.cache
def compiled(recipe: Recipe, widths: tuple[int, ...], backend: str, domain: str = "real") -> Net:
    """Compile a recipe, which takes and returns lists of values. Each list is the last axis of one tensor."""
    graph = Graph()
    inputs = [[graph.add("input", (), Element(slot, (i,))) for i in range(width)] for slot, width in enumerate(widths)]
    parts = []
    for results in recipe(*inputs):
        parts.append(Layout("array", len(graph.outputs), (len(results),)))
        graph.outputs += tuple(results)
    slots = tuple(Slot(sympy.IndexedBase(f"x{slot}"), f"x{slot}", (width,)) for slot, width in enumerate(widths))
    formula = Formula(graph, Layout("list", 0, None, tuple(parts)), slots, (), ())
    net: Future[Net] = Future()

    def build() -> None:
        try:
            units = load_library("exact")
            lowered = Compiled.from_formula(formula, Settings(domain == "complex", rewrite=False), units, exact=True)
            net.set_result(Net(lowered, units, Parameters({}), Functions({}), fusion=backend))
        except BaseException as error:
            net.set_exception(error)

    # The graph outlives this call. In a thread of its own, its weights escape the caller's torch.func transforms,
    # inference mode and default device. A thread pool would refuse the work once the main thread has ended.
    threading.Thread(target=build).start()
    return net.result()


def run(recipe: Recipe, *tensors: Tensor) -> list[Tensor]:
    """Run a recipe on tensors of shape `(rows, width)`."""
    on_cpu = tensors[0].device.type == "cpu"
    net = compiled(recipe, tuple(tensor.shape[-1] for tensor in tensors), BACKEND if on_cpu else "torch")
    if net.backend == "native" or not on_cpu or len(tensors[0]) <= _ROWS_PER_CALL:
        return list(net(*tensors))
    chunks = zip(*(tensor.split(_ROWS_PER_CALL) for tensor in tensors), strict=True)
    return [torch.cat(parts) for parts in zip(*(net(*chunk) for chunk in chunks), strict=True)]
