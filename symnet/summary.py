"""What `print(net)` shows."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.ir.graph import Node
from symnet.state import ModuleState, present_values

# Past this many nodes, or with an exact number this large, the formula is not written out.
_LARGEST_PRINTED = 100
_LARGEST_NUMBER = 10**200


def summary(net: ModuleState) -> str:
    nodes = net.compiled.formula.graph.ordered()
    kinds = Counter(kind for _, kind in net.dag.nodes(data="kind"))
    text = str(net.compiled.to_sympy(present_values(net, substitute=False))) if _is_small(nodes) else ""
    lines = [
        f"formula: {text if 0 < len(text) <= 200 else f'{len(nodes):,} nodes'}",
        f"inputs: {listing([slot.name for slot in net.compiled.formula.inputs])}",
        f"parameters: {listing([_describe(name, value) for name, value in net.params.items()])}" * bool(net.params),
        f"functions: {listing(list(net.functions))}" * bool(net.functions),
        f"graph: {kinds['unit']:,} units, {kinds['sign']:,} sign nodes, {kinds['torch']:,} plain torch nodes"
        + f", {kinds['loop']:,} loops with nodes of their own" * bool(kinds["loop"]),
        f"{'complex' if net.compiled.settings.is_complex else 'real'} domain, {net.units.name!r} library, "
        + (f"fused ({net.backend})" if net.fusion else "frozen" if net.compiled.frozen else "unfrozen")
        + f", {len(net.tuned)} tuned units" * bool(net.tuned),
    ]
    return "Net(\n" + "".join(f"  {line}\n" for line in lines if line) + ")"


def _is_small(nodes: Sequence[Node]) -> bool:
    """Whether the formula is short when shared subexpressions are written out each time."""
    sizes: dict[Node, int] = {}
    for node in nodes:
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
        numbers = [node.attr] if node.is_exact else node.attr if node.op == "product" else []
        is_long = any(max(map(abs, number.as_integer_ratio())) > _LARGEST_NUMBER for number in numbers)
        if is_long or sizes[node] > _LARGEST_PRINTED:
            return False
    return len(nodes) <= _LARGEST_PRINTED


def _describe(name: str, value: Tensor) -> str:
    return f"{name} {tuple(value.shape)}" if value.ndim or value.is_meta else f"{name} = {value.item():.6g}"
