"""Small linear systems and determinants by Gaussian elimination, with partial pivoting done by selections."""

from collections.abc import Sequence

from ...ir.graph import Graph, Node
from .routine import NoKernel

# The code grows with the cube of the size, and a determinant's adjoint with the fifth power.
_LARGEST = {"solve": 12, "det": 6}
# In a solver's steps, where torch would be far slower, it is this for a dense system. Zeros cost nothing.
_LARGEST_IN_LOOPS = 32


def _triangular(rows: list[list[Node]], *, may_be_singular: bool) -> list[Node]:
    """Eliminate below the diagonal, in place, and give the condition of each exchange of rows."""
    exchanges, is_sparse = [], len(rows) > _LARGEST["solve"]
    for k, top in enumerate(rows):
        for row in rows[k + 1 :]:
            if is_sparse and row[k].is_number(0):
                continue
            exchanges.append(larger := top[k].call("abs") < row[k].call("abs"))
            for j in range(k, len(top)):
                if top[j] is not row[j]:
                    top[j], row[j] = larger.select(row[j], top[j]), larger.select(top[j], row[j])
        # Under a pivot of 0 there are only zeros.
        pivot = top[k].call("eq", 0).select(1, top[k]) if may_be_singular else top[k]
        for row in rows[k + 1 :]:
            if is_sparse and row[k].is_number(0):
                continue
            ratio = row[k] / pivot
            for j in range(k + 1, len(top)):
                row[j] = row[j] if is_sparse and top[j].is_number(0) else row[j] - ratio * top[j]
    return exchanges


def _rows(entries: Sequence[Node], count: int) -> list[list[Node]]:
    length = len(entries) // count
    return [list(entries[i * length : (i + 1) * length]) for i in range(count)]


def _determinant(entries: Sequence[Node], size: int) -> Node:
    graph, rows = entries[0].graph, _rows(entries, size)
    exchanges = _triangular(rows, may_be_singular=True)
    result = graph.product(row[k] for k, row in enumerate(rows))
    for exchanged in exchanges:
        result = exchanged.select(-result, result)
    # As in the torch code, an entry that is not finite gives NaN.
    return graph.sum((result, *(entry - entry for entry in entries)))


def _solution(entries: Sequence[Node], size: int) -> list[Node]:
    sides = zip(_rows(entries[: size**2], size), _rows(entries[size**2 :], size), strict=True)
    rows = [left + right for left, right in sides]
    _triangular(rows, may_be_singular=False)
    for k, row in reversed(list(enumerate(rows))):
        for j in range(size, len(row)):
            for i in range(k + 1, size):
                row[j] = row[j] if size > _LARGEST["solve"] and row[i].is_number(0) else row[j] - row[i] * rows[i][j]
            row[j] = row[j] / row[k]
    return [entry for row in rows for entry in row[size:]]


def _suits_a_loop(entries: Sequence[Node], size: int) -> bool:
    band = max(abs(k // size - k % size) for k in range(size**2) if k == 0 or not entries[k].is_number(0))
    return size * min(size, 2 * band) ** 2 <= _LARGEST_IN_LOOPS**3


def eliminate(graph: Graph, op: str, *, in_solver: bool = False) -> Graph:
    """`graph` with its `solve` or its `det` nodes written out."""
    solutions: dict[Node, list[Node]] = {}

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "item" and node.args[0] in solutions:
            return solutions[node.args[0]][int(node.attr)]
        if node.op != op:
            return None
        if node.attr.size > _LARGEST[op] and not (in_solver and _suits_a_loop(args, node.attr.size)):
            raise NoKernel(f"{op} of size {node.attr.size}")
        if op == "det":
            return _determinant(args, node.attr.size)
        solutions[node] = _solution(args, node.attr.size)
        return None

    return graph.rewrite(rule) if op in graph.ops else graph
