"""Physical units, as linear constraints on exponents.

By Buckingham's π theorem, a formula whose numbers have no units is one product of columns, which has the target's
unit, times a function of products that have none. The search is given those products as its columns.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.compiler.runtime.physical_units import split_unit
from symnet.errors import SymnetValueError, import_extra
from symnet.regression.model import Evaluation, Factor, Factors, Node, Term, power, total
from symnet.regression.simplify import simplify
from symnet.regression.table import Table

_MOST_BASES = 100


class Groups(NamedTuple):
    """`scale` has the target's unit, and the `dimensionless` products have none."""

    scale: Factors
    dimensionless: list[Factors]

    def table(self, table: Table) -> Table:
        scale, *columns = (Evaluation(total(Term(1.0, f)), table).value for f in (self.scale, *self.dimensionless))
        return Table.of(np.reshape(columns, (-1, len(table))), table.target, table.weights**2, scale)

    def expanded(self, net: Node, column_signs: Sequence[int]) -> Node | None:
        """A network of the groups as one of the columns."""

        def rebuilt(base: int | Node) -> Node:
            if isinstance(base, int):
                factors = self.dimensionless[base]
                signs = [column_signs[f.base] for f in factors if f.odd and isinstance(f.base, int)]
                return Node("sum", (Term(1.0, factors, 0),), math.prod(signs))
            terms = [t._replace(factors=tuple(f._replace(base=rebuilt(f.base)) for f in t.factors)) for t in base.terms]
            return base._replace(terms=tuple(terms))

        return simplify(total(Term(1.0, (*self.scale, Factor(rebuilt(net)._replace(sign=0))), 0)), column_signs)


def dimension_matrix(units: Mapping[str, Any], names: Sequence[str]) -> sympy.Matrix:
    """The exponent of each base dimension (a row) in each name's unit (a column)."""
    if missing := [name for name in names if name not in units]:
        raise SymnetValueError(f'units has nothing for {missing[0]!r}. Give every column a unit, or "" if it has none')
    registry = import_extra("pint", "units").get_application_registry()
    found = []
    for name in names:
        try:
            one = registry.Quantity(1.0, registry.Unit(str(units[name])))
        except Exception as error:  # pint's parser raises many kinds.
            raise SymnetValueError(
                f'the unit {units[name]!r} of {name!r} cannot be read. Write it like "kg*m/s^2"'
            ) from error
        _, unit = split_unit(one, repr(name))
        assert unit is not None
        if unit.offset:
            raise SymnetValueError(
                f"{name!r} is in {units[name]}, whose zero is not the absolute zero, so its ratios mean nothing. "
                'Convert the column to kelvin, or write "K" if it holds differences of temperature'
            )
        found.append(dict(unit.dimensions))
    bases = sorted({base for each in found for base in each}) or [""]
    return sympy.Matrix([[sympy.nsimplify(each.get(base, 0), rational=True) for each in found] for base in bases])


def have_one_dimension(first: Any, second: Any, name: str) -> bool:
    """Whether two physical units of the column `name` measure the same kind of quantity."""
    matrix = dimension_matrix({name: first, f"{name} itself": second}, [name, f"{name} itself"])
    return bool(matrix[:, 0] == matrix[:, 1])


def dimensionless_groups(units: Mapping[str, Any], names: Sequence[str], target: str, table: Table) -> Groups:
    return groups_for(dimension_matrix(units, [*names, target]), target, table)


def groups_for(matrix: sympy.Matrix, target: str, table: Table) -> Groups:
    """The simplest of the ways to choose them. The matrix has the dimensions of the columns and then of the target."""
    count = matrix.cols - 1
    rank = matrix[:, :-1].rank()
    if matrix.rank() > rank:
        raise SymnetValueError(
            f"no product of the columns has the unit of {target!r}. If the law has a constant with a unit, such as G, "
            "add it as a column; or leave units out"
        )
    options = []
    usable = [column for column in range(count) if not table.has_zero[column] and any(matrix[:, column])]
    for basis in itertools.islice(itertools.combinations(usable, rank), 20 * _MOST_BASES):
        others = [column for column in range(count + 1) if column not in basis]
        reduced, pivots = matrix[:, [*basis, *others]].rref()
        if pivots != tuple(range(rank)):
            continue
        products = []
        for position, column in enumerate(others, rank):
            exponents = dict(zip(basis, reduced[:rank, position], strict=True))
            if column < count:
                whole = math.lcm(*(p.q for p in exponents.values()))
                exponents = {column: whole} | {c: -whole * p for c, p in exponents.items()}
            products.append(tuple(power(c, float(p)) for c, p in sorted(exponents.items()) if p))
        if all(f.is_plain or table.column_signs[f.base] == 1 for f in products[-1]):  # type: ignore[index]
            options.append((sum(2 + abs(f.power) + 4 * (f.power % 1) for each in products for f in each), products))
        if len(options) == _MOST_BASES:
            break
    if not options:
        raise SymnetValueError(
            "the units cannot be cancelled without dividing by a column that holds 0, or taking the root of one that "
            "is negative. Drop those rows, or leave units out"
        )
    *dimensionless, scale = min(options)[1]
    return Groups(scale, dimensionless)
