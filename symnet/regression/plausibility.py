"""What a scientist would hold against a formula, in nats, which it must earn back by fitting the data better."""

import math

import numpy as np

from symnet.regression.model import FREE, Evaluation, Node, columns_of, nodes
from symnet.regression.table import Array, Table

_POLE = 25.0
# Trained exponents up to this size are ordinary.
_LARGEST_EXPONENT = 5.0
# In decades, beyond the target's own size. Planck's constant squared is still ordinary.
_LARGEST_WEIGHT = 70.0
# Over a narrow range far from 0, as of time stamps, any power of a column can stand in for the column itself.
_LOOKALIKE, _NARROW = 5.0, 0.01
_FAST_WAVE = 25.0
# A wave with fewer distinct values than this to a period can be an alias of anything.
_VALUES_PER_PERIOD = 3.0
# So can half a period or more through a column with no more levels than this.
_ORDINAL_LEVELS = 7
_NESTED, _WAVE, _STEEP, _FLAT = 4.0, 5.0, 1.5, 5.0
_SMALLEST_EXPONENT, _ORDINARY_EXPONENT = 0.02, 4.0
_WILD = 25.0
_PROBES = 400
# How far a synthetic row moves at most, as a share of the difference between two rows.
_ALONG, _ACROSS = 0.6, 0.1
_DRIFTED = 0.2
# A formula may leave the range of its values this many times further where a column has drifted.
_LENIENCE = 4.0
_FEW_LEVELS = 10


def implausibility(found: Evaluation) -> float:
    """The cost of poles within the data, of extreme exponents and weights, and of waves too fast for their column."""
    nats, decades = 0.0, _LARGEST_WEIGHT + abs(math.log10(found.table.unit))
    for node in found.nodes:
        nats += _wave_cost(node, found)
        for weight, factors, mode in node.terms:
            # The weight of an exponential holds the origin of its argument, as in exp((1990 - year)/7).
            has_exp = any(isinstance(factor.base, Node) and factor.base.function == "exp" for factor in factors)
            if mode & FREE and weight and not has_exp:
                nats += max(abs(math.log10(abs(weight))) - decades, 0) / 4
            for base, power, _, free in factors:
                nats += min(3 * max(abs(power) - _LARGEST_EXPONENT, 0), 30) * (free or isinstance(base, Node))
                nats += _LOOKALIKE * (isinstance(base, int) and power != 1 and _is_narrow(found.table.columns[base]))
                nats += _POLE * (power < 0 and bool(np.ptp(found.signs[base])))
    return nats


def awkwardness(net: Node) -> float:
    """The further cost of what a law may well have, but what an approximation should do without.

    That is a function inside another, a wave in several columns, and an exponent that is large or all but 0.
    """
    nats = 0.0
    for node in nodes(net):
        if node.function != "sum":
            inside = sum(inner.function != "sum" for inner in nodes(node)[:-1])
            is_mixed_wave = node.function in ("sin", "cos", "tan") and len(columns_of(node)) > 1
            nats += _NESTED * inside + _WAVE * is_mixed_wave
        for size in (abs(factor.power) for term in node.terms for factor in term.factors):
            nats += _STEEP * max(size - _ORDINARY_EXPONENT, 0) + _FLAT * (size < _SMALLEST_EXPONENT)
    return nats


def _is_narrow(column: Array) -> bool:
    return bool(np.ptp(column) < _NARROW * abs(column[0]))


def _wave_cost(node: Node, found: Evaluation) -> float:
    if node.function not in ("sin", "cos", "tan"):
        return 0.0
    angles = found.sums[node]
    has_pole = node.function == "tan" and np.ptp(np.round(angles / math.pi)) > 0
    is_fast = len(np.unique(angles)) < _VALUES_PER_PERIOD * (1 + np.ptp(angles) / (2 * math.pi))
    levels = min((len(np.unique(found.table.columns[column][:500])) for column in columns_of(node)), default=math.inf)
    is_ordinal = levels <= _ORDINAL_LEVELS and np.ptp(angles) > math.pi
    return _POLE * bool(has_pole) + _FAST_WAVE * bool(is_fast or is_ordinal)


def _reach(column: Array) -> tuple[float, float]:
    """How far new rows may lie beyond each end: as far again as the three outermost rows are spread, or a tenth more.

    A column of one sign keeps it. It may reach 0 only if it counts in steps, and its least value is rare.
    """
    ordered, ends = np.sort(column), []
    for edge, inner, direction in ((ordered[0], ordered[:4][-1], -1), (ordered[-1], ordered[-4:][0], 1)):
        step = max(abs(edge - inner), min(np.ptp(ordered) / 10, abs(edge) / 5))
        if direction * edge <= 0 and step >= abs(edge):
            step = abs(edge) * (0.5 if (column % 1).any() else 1)
        ends.append(float(edge + direction * step))
    return ends[0], ends[1]


def _far_reach(column: Array) -> tuple[float, float]:
    """How far a column may drift, as in a later year: by half its range, but at most half of the way to 0."""
    low, high, step = column.min(), column.max(), np.ptp(column) / 2
    down, up = min(step, low / 2) if low >= 0 else step, min(step, -high / 2) if high <= 0 else step
    return float(low - down), float(high + up)


def nearby_rows(table: Table, indicators: frozenset[int], count: int) -> tuple[Array, Array]:
    """Synthetic rows such as the future may bring: the row that each was made from, and their columns.

    Each moves along the difference of two other rows, which keeps the columns' correlations, and a little in each
    column on its own. In some, one column has drifted beyond its range. A column of a few levels keeps to them, and
    an indicator stays as it is.
    """
    generator, own = np.random.default_rng(0), table.columns
    sources = np.resize(generator.permutation(len(table)), count)
    start, (first, second) = own[:, sources], generator.integers(len(table), size=(2, count))
    columns = start + (own[:, first] - own[:, second]) * generator.uniform(0, _ALONG, count)
    columns += (start - generator.permuted(own[:, first], axis=1)) * generator.uniform(-_ACROSS, _ACROSS, start.shape)
    drifted = np.where(generator.random(count) < _DRIFTED, generator.integers(len(own), size=count), -1)
    for position, column in enumerate(own):
        (low, high), moved, levels = _reach(column), columns[position], np.unique(column)
        moved = np.where((low <= moved) & (moved <= high) & (position not in indicators), moved, start[position])
        side = (start[position] > np.median(column)).astype(int)
        edges, ends = levels[[0, -1]][side], np.array(_far_reach(column))[side]
        is_drifted = (drifted == position) & (position not in indicators)
        moved = np.where(is_drifted, edges + (ends - edges) * generator.random(count), moved)
        has_levels = len(levels) <= min(_FEW_LEVELS, len(column) / 4)
        columns[position] = levels[abs(moved[:, None] - levels).argmin(1)] if has_levels else moved
    return sources, columns


class Probes:
    """Points between the rows and a little beyond them, where a formula should not run wild either."""

    def __init__(self, table: Table, indicators: frozenset[int]) -> None:
        generator, count = np.random.default_rng(0), len(table.columns)
        first, second = generator.integers(len(table), size=(2, _PROBES))
        start, end = table.columns[:, first], table.columns[:, second]
        columns = start + (end - start) * generator.uniform(-0.25, 0.5, start.shape)
        low, high = np.reshape([_reach(column) for column in table.columns], (count, 2)).T
        columns = columns.clip(low[:, None], high[:, None])
        # The row with each column's least value, and that with its greatest, are moved outwards: a little, and far.
        ends = np.tile(np.hstack([table.columns.argmin(1), table.columns.argmax(1)]), 2)
        far = np.reshape([_far_reach(column) for column in table.columns], (count, 2)).T
        beyond = table.columns[:, ends]
        beyond[np.tile(np.arange(count), 4), np.arange(4 * count)] = np.hstack([low, high, *far])
        self._lenience = np.repeat([1, _LENIENCE], [_PROBES + 2 * count, 2 * count])
        columns, first = np.hstack([columns, beyond]), np.hstack([first, ends])
        columns[sorted(indicators)] = table.columns[sorted(indicators)][:, first]
        self._table = Table.of(columns, table.target[first])

    def wildness(self, net: Node, values: Array) -> float:
        """The cost of probes at which the network is not finite, or far outside its `values` on the rows."""
        probed = Evaluation(net, self._table).value
        low, high = values.min(), values.max()
        distances = np.maximum(low - probed, probed - high) / self._lenience
        excess = distances.max() / (high - low + 1e-9 * abs(high) + 1e-300)
        return min(4 * math.log(max(2 * excess, 1)), _WILD) if math.isfinite(excess) else _WILD
