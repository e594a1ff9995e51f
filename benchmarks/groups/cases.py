"""Laws whose constants differ by group, and their judge. Every third case was kept apart from development."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import sympy as sp
from scipy.optimize import least_squares

from benchmarks.corpus import read_rows
from benchmarks.discovery.judge import is_recovered, with_parameters
from benchmarks.discovery.laws import Array, Law, Range, lambdified

# Of a case with more groups, only so many are judged.
JUDGED = 12
_EQUAL, _ROWS_TO_JUDGE = 1e-6, 40


@dataclass(frozen=True)
class Case:
    """The names in `own` are drawn once for each group. So are those in `given`, which the table has as columns.

    Each group has between `rows[0]` and `rows[1]` rows. Its noise is `noise`, times or over at most `disparity`.
    """

    name: str
    text: str
    ranges: dict[str, tuple]
    own: tuple[str, ...]
    given: tuple[str, ...] = ()
    groups: int = 10
    rows: tuple[int, int] = (30, 30)
    noise: float = 0.01
    disparity: float = 1.0
    form: str | None = None

    def _drawn(self, seed: int) -> list[dict[str, float]]:
        generator, names = np.random.default_rng([seed, zlib.crc32(self.name.encode())]), (*self.own, *self.given)
        return [
            {name: float(Range(*self.ranges[name]).draw(1, generator)[0]) for name in names} for _ in range(self.groups)
        ]

    @cached_property
    def _whole(self) -> Law:
        return Law(self.name, self.text, {name: Range(*ends) for name, ends in self.ranges.items()})

    def _law(self, group: int, drawn: dict[str, float]) -> Law:
        expr = self._whole.expr.xreplace(
            {each: drawn[each.name] for each in self._whole.symbols if each.name in self.own}
        )
        read = {name: each for name, each in self._whole.ranges.items() if name not in self.own}
        return Law(
            f"{self.name} {group}", str(expr), read | {name: Range(drawn[name], drawn[name]) for name in self.given}
        )

    def laws(self, seed: int) -> list[Law]:
        """One for each group."""
        return [self._law(*each) for each in enumerate(self._drawn(seed))]

    def fitted_laws(self, seed: int) -> list[sp.Expr]:
        """The best that a search could give: the law itself, with each judged group's constants fitted to its rows."""
        table, function, exprs = self.table(seed), lambdified(self._whole.symbols, self._whole.expr), []
        for group, drawn in enumerate(self._drawn(seed)[:JUDGED]):
            rows = {name: column[table["group"] == group] for name, column in table.items()}

            def errors(constants: Array, rows: dict[str, Array] = rows) -> Array:
                values = rows | dict(zip(self.own, constants, strict=True))
                return function(*(values[name] for name in self.ranges)) / rows["target"] - 1

            found = least_squares(errors, [drawn[name] for name in self.own]).x.tolist()
            exprs.append(self._law(group, drawn | dict(zip(self.own, found, strict=True))).expr)
        return exprs

    def table(self, seed: int) -> dict[str, Array]:
        """With the columns `group` and `target`."""
        generator, parts = np.random.default_rng(seed), []
        for group, law in enumerate(self.laws(seed)):
            rows = int(generator.integers(*self.rows, endpoint=True))
            noise = self.noise * self.disparity ** generator.uniform(-1, 1)
            columns, target = law.table(noise=noise, seed=100 + seed, rows=rows)
            parts.append(columns | {"group": np.full(len(target), group), "target": target})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def count_right(self, seed: int, exprs: Sequence[sp.Expr], tolerance: float = math.inf) -> int:
        """How many groups' formulas pass the judge of any discovery. With no tolerance, it judges only their form."""
        pairs = zip(self.laws(seed), exprs, strict=False)
        return sum(is_recovered(law, law.parse(str(expr)), tolerance) for law, expr in pairs)

    def has_the_constants(self, seed: int, expr: sp.Expr, params: dict[str, Any]) -> bool:
        """Whether as many constants differ as in the law, and they alone take the formula through every group.

        The formula's floats are refitted to rows without noise, as numbers that the groups share.
        """
        own = {name: values for name, values in params.items() if np.ndim(values)}
        if len(own) != len(self.own):
            return False
        laws, floats = self.laws(seed)[:JUDGED], {}
        tables = [law.table(seed=1, rows=_ROWS_TO_JUDGE) for law in laws]
        template = with_parameters(expr, floats)
        symbols = [*map(sp.Symbol, (*laws[0].ranges, *own)), *floats]
        function = lambdified(symbols, template)
        start = np.concatenate([list(floats.values()), *(values[: len(laws)] for values in own.values())])

        def errors(ratios: Array) -> Array:
            shared, rest = np.split(start * ratios, [len(floats)])
            with np.errstate(all="ignore"):
                misses = [
                    (function(*columns.values(), *constants, *shared) - target) / abs(target).max()
                    for (columns, target), constants in zip(tables, rest.reshape(len(own), len(laws)).T, strict=True)
                ]
            return np.nan_to_num(np.concatenate(misses), nan=1e3).clip(-1e6, 1e6)

        return bool(abs(least_squares(errors, np.ones(len(start)), method="lm", max_nfev=2000).fun).max() < _EQUAL)


def read_cases(path: str | Path) -> list[Case]:
    """From rows with `name`, `expr`, `vars` and `per_group`."""
    return [Case(row["name"], row["expr"], row["vars"], tuple(row["per_group"])) for row in read_rows(path)]


CASES = [
    Case(
        "enzymes",
        "V*S/(K + S + S**2/Ki)",
        {"S": (0.1, 30, "log"), "V": (2, 10), "K": (0.5, 3), "Ki": (8, 40)},
        ("V", "K", "Ki"),
        groups=12,
        rows=(12, 24),
        noise=0.03,
    ),
    Case(
        "cooling to one room",
        "21.3 + B*exp(-k*t)",
        {"t": (0, 30), "B": (30, 70), "k": (0.05, 0.2)},
        ("B", "k"),
        rows=(6, 40),
        disparity=3,
    ),
    Case(
        "Hill with one slope",
        "V*c**2.6/(K + c**2.6)",
        {"c": (0.3, 10, "log"), "V": (50, 120), "K": (2, 20)},
        ("V", "K"),
        rows=(15, 15),
    ),
    Case(
        "one Michaelis constant",
        "V*S/(1.7 + S)",
        {"S": (0.2, 20, "log"), "V": (1, 30, "log")},
        ("V",),
        groups=300,
        rows=(2, 6),
    ),
    Case(
        "dose sets the height",
        "0.37*dose*exp(-k*t)",
        {"t": (0.5, 12), "dose": (50, 400), "k": (0.1, 0.4)},
        ("k",),
        given=("dose",),
        groups=12,
        rows=(8, 12),
    ),
    Case(
        "peaks of one width",
        "A*exp(-(x - m)**2/1.8)",
        {"x": (0, 6), "A": (1, 5), "m": (2, 4)},
        ("A", "m"),
        groups=8,
    ),
    Case(
        "lines through one point",
        "a*(T + 273.15)",
        {"T": (-150, 200), "a": (0.2, 1.0)},
        ("a",),
        groups=6,
        rows=(10, 10),
    ),
    Case(
        "rate law in a form",
        "k*exp(-E/T)*c/(1 + 0.8*c)",
        {"T": (1, 3), "c": (0.2, 6), "k": (1, 5), "E": (1.5, 3)},
        ("k", "E"),
        groups=8,
        rows=(20, 20),
        form="exp(-E/T)*f(c)",
    ),
    Case(
        "logistic growth",
        "C/(1 + B*exp(-0.62*t))",
        {"t": (0, 14), "C": (5, 15), "B": (10, 80)},
        ("C", "B"),
        rows=(14, 14),
    ),
]


def is_kept_apart(case: Case) -> bool:
    return case in CASES[2::3]
