"""A module as C source, for firmware and other languages."""

from typing import Any

from numpy.typing import NDArray

from symnet.compiler.ir.graph import Node
from symnet.compiler.ir.record import OPERATORS
from symnet.compiler.targets.c.export import export_c
from symnet.errors import SymnetValueError
from symnet.module import Net
from symnet.state import folded_graph, program_of, require_net

_C_TYPES = {"float64": "double", "double": "double", "float32": "float", "float": "float"}
# The file's comment shows a formula of up to this many terms and symbols, written out.
_LONGEST_SHOWN = 60


def _description(net: Net) -> list[str]:
    graph = net.compiled.formula.graph
    sizes: dict[Node, int] = {}
    for node in graph.ordered():
        own = _LONGEST_SHOWN if OPERATORS[node.op].has_body else 1
        sizes[node] = min(_LONGEST_SHOWN, own + sum(sizes[arg] for arg in node.args))
    if sum(sizes[output] for output in graph.outputs) >= _LONGEST_SHOWN:
        return []
    return [f"result = {net.to_sympy(substitute=False)}"]


def to_c(net: Net, *, name: str = "formula", dtype: Any = "float64", full_range: bool | None = None) -> str:
    """One C99 file that defines `void name(const double *in, double *out)`, for one row. It needs only `math.h`.

    Parameters have their present values. A comment gives the order of the inputs and outputs. With
    `dtype="float32"` the function takes, computes in and gives `float`. If a part of the formula overflows or
    underflows, it computes the row again on mantissas and exponents, as the module does. `full_range=False` leaves
    that out, for shorter code, and `full_range=True` always computes in that slower form.

    >>> import symnet
    >>> source = symnet.to_c(symnet.compile("k*sin(x)", parameters={"k": 1.5}), name="wave")
    >>> print(source[source.rindex("void"):], end="")
    void wave(const double *in, double *out)
    {
        const double in_x = in[0];
        const double par_k = 1.5;
        out[0] = par_k * sin(in_x);
    }
    """
    require_net(net, "to_c")
    # torch's and NumPy's dtypes do as well as their names. Python's `float` is a double.
    spelled = "double" if dtype is float else str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if spelled not in _C_TYPES:
        raise SymnetValueError(f'C is written for dtype="float64" or "float32", not {dtype!r}')
    if net.device.type == "meta":
        raise SymnetValueError("a module on the meta device has no weights to write. Load its state dict first")
    frozen = net if net.compiled.frozen else net.fuse("torch")

    def held_value(kind: str, slot: Any) -> NDArray[Any]:
        tensor = net.params.values()[slot] if kind == "parameter" else net.tuned[slot].weights()  # type: ignore[operator]
        array: NDArray[Any] = (tensor if tensor.is_complex() else tensor.cpu().double()).numpy(force=True)
        return array

    program = program_of(frozen, folded_graph(frozen))
    return export_c(program, held_value, name, _C_TYPES[spelled], _description(net), full_range=full_range)
