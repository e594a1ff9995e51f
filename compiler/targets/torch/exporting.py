"""A region for torch.export, ONNX and torch.jit.trace: in torch's own operators, so that it runs without symnet."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...environment.torch_internals import is_recorded, is_tracing, physical
from ...ir.derivative import partials
from ...ir.expansion import expand_composites
from ...ir.graph import Graph, Node, as_float
from ...ir.masking import mask_branches
from ...ir.record import OPERATORS
from ...lower.passes.overflow_fallback import Region, has_domain
from ...lower.passes.scaling import scale, without_exponents
from ...operators.elementary_forms import ELEMENTARY_FORMS
from ...operators.scaled import LONGEST_SHIFT
from ...operators.scaled_special import RECIPES
from .overflow_fallback import Code, Operands, Results, limits, narrowed, tensor_code

# ONNX Runtime has these in float32 alone.
_ONLY_SINGLES = ("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc")
# float64 holds any product of so many float32 numbers.
_HIGHEST_DEGREE = 7


def _degree(graph: Graph) -> float:
    """The most operands that are multiplied together. An exponential counts as infinitely many."""
    degrees: dict[Node, float] = {}
    for node in graph.ordered():
        record, own = OPERATORS[node.op], [degrees[arg] for arg in node.args]
        if node.op == "constant":
            degrees[node] = abs(math.log2(abs(as_float(node.attr)) or 1)) / 128
        elif node.op == "product":
            degrees[node] = sum(degree * abs(power) for degree, power in zip(own, node.attr, strict=True))
        else:
            is_steep = record.overflows or record.underflows or record.several_results
            degrees[node] = math.inf if is_steep else 0 if record.bound < math.inf else max(own, default=1)
    return max(degrees.values())


def _in_elementary_form(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
    return ELEMENTARY_FORMS[node.op](*args) if node.op in ELEMENTARY_FORMS else None


def _with_first_derivatives(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
    """Autograd cannot enter a scaled special function. f(x) exp(r·x - r·x), with r = f'/f held fixed, has f's slope."""
    if node.op not in RECIPES or OPERATORS[node.op].at_zero is not None:
        return None
    value = graph.rebuild(node, args)
    pairs = zip(args, partials(value), strict=True)
    growth = graph.sum(x * (graph.lift(d) / value).call("detach") for x, d in pairs if d and not isinstance(d, str))
    change = growth - growth.call("detach")
    return change.call("eq", 0).select(value.call("detach") * change.call("exp"), value)


def _for_onnx(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
    """Its optimiser merges a minimum and a maximum into a step that it loses track of inside a branch."""
    if node.op in ("min", "max"):
        a, b = args
        return (b < a if node.op == "min" else a < b).select(b, a) if b.op == "constant" else None
    if node.op != "ldexp":
        return without_exponents(graph, node, args)
    shift = (abs(args[1]) > LONGEST_SHIFT).select(args[1].call("sign") * LONGEST_SHIFT, args[1])
    half = (shift * 0.5).call("floor")
    return args[0] * half.call("exp2") * (shift - half).call("exp2")


def _in_singles(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
    return graph.add("in_float32", args, node.op) if node.op in _ONLY_SINGLES else None


@functools.lru_cache(64)
def exported(region: Region, dtype: torch.dtype, is_onnx: bool) -> Callable[[Tensor, Operands, bool], Results]:
    """`(like, operands, is_training) -> outputs`, with a branch that the program takes if any row needs it.

    A trace has no branches, and torch traces a branch anew in every backward pass. For those two, the extended form
    always runs, on as many rows as need it, which is usually none.
    """

    def code(graph: Graph, *, is_wide: bool) -> Code:
        graph = expand_composites(graph)
        graph = graph.rewrite(_in_singles) if is_wide and is_onnx and dtype is torch.float32 else graph
        return tensor_code(graph.rewrite(_for_onnx) if is_onnx else mask_branches(graph))

    region = Region(region.source.rewrite(_in_elementary_form), region.arity, region.is_derivative)
    graph, plain = region.graph, code(region.graph, is_wide=False)
    if not (checked := region.checked(dtype.itemsize)):
        return lambda like, operands, _: plain(None, like, None, operands)
    # Tracing takes milliseconds for each step, and mantissas and exponents take some thirty times as many.
    if dtype is not torch.float32 or _degree(graph) > _HIGHEST_DEGREE:
        graph = scale(graph.rewrite(_with_first_derivatives))
    check, wide_code = tensor_code(checked), code(graph, is_wide=True)
    takes_limits = region.is_derivative and any(map(has_domain, region.graph.ordered()))
    approaching = takes_limits and code(region.approaching(), is_wide=True)

    def ordinary(mask: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        results = plain(None, operands[0].to(dtype), None, operands)
        return tuple(result.expand(mask.shape).clone(memory_format=torch.contiguous_format) for result in results)

    def extended(mask: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        # Each form sends gradients back from its own rows alone.
        old = ordinary(mask, *(torch.where(mask, x.detach(), x) for x in operands))
        wide = [torch.where(mask, x, x.detach()).double() for x in operands]
        new = wide_code(None, wide[0], None, wide)
        new = limits(approaching, None, wide[0], wide, new) if approaching else new
        return tuple(torch.where(mask, a.to(dtype), b).contiguous() for a, b in zip(new, old, strict=True))

    def by_index(mask: Tensor, *operands: Tensor) -> Results:
        rows = mask.reshape(-1).nonzero()[:, 0]
        old = ordinary(mask, *(torch.where(mask, x.detach(), x) for x in operands))
        new = extended(*(x.expand(mask.shape).reshape(-1)[rows] for x in (mask, *operands)))
        return [a.reshape(-1).index_copy(0, rows, b).reshape(mask.shape) for a, b in zip(old, new, strict=True)]

    def call(like: Tensor, operands: Operands, is_training: bool) -> Results:
        operands = operands or [like.new_zeros(())]
        results: Results
        *values, mask = check(None, like, None, [x.detach() for x in operands])
        mask = torch.broadcast_tensors(mask, *operands)[0].contiguous()
        is_training = (
            is_training and torch.compiler.is_exporting() and not is_onnx and any(x.requires_grad for x in operands)
        )
        if not is_recorded():
            results = (extended if physical(mask).any() else ordinary)(mask, *operands)
        elif is_training or is_tracing():
            results = by_index(mask, *operands)
        else:
            results = torch.ops.higher_order.cond(mask.any(), extended, ordinary, (mask, *operands))
        return [narrowed(whole, value.shape) for whole, value in zip(results, values, strict=True)]

    return call
