"""Laws whose constants differ by group, and their judge. Every third case was kept apart from development."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sympy as sp
from scipy.optimize import least_squares

from benchmarks.corpus import read_rows
from benchmarks.discovery.judge import NOISY, _with_parameters, is_recovered
from benchmarks.discovery.laws import Array, Law, Range, lambdified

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

    def laws(self, seed: int) -> list[Law]:
        """One for each group."""
        generator, laws = np.random.default_rng([seed, zlib.crc32(self.name.encode())]), []
        ranges = {name: Range(*ends) for name, ends in self.ranges.items()}
        whole = Law(self.name, self.text, ranges)
        for group in range(self.groups):
            drawn = {name: float(ranges[name].draw(1, generator)[0]) for name in (*self.own, *self.given)}
            expr = whole.expr.xreplace({each: drawn[each.name] for each in whole.symbols if each.name in self.own})
            read = {name: each for name, each in ranges.items() if name not in self.own}
            read |= {name: Range(drawn[name], drawn[name]) for name in self.given}
            laws.append(Law(f"{self.name} {group}", str(expr), read))
        return laws

    def table(self, seed: int) -> dict[str, Array]:
        """With the columns `group` and `target`."""
        generator, parts = np.random.default_rng(seed), []
        for group, law in enumerate(self.laws(seed)):
            rows = int(generator.integers(*self.rows, endpoint=True))
            noise = self.noise * self.disparity ** generator.uniform(-1, 1)
            columns, target = law.table(noise=noise, seed=100 + seed, rows=rows)
            parts.append(columns | {"group": np.full(len(target), group), "target": target})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def has_the_law(self, seed: int, group: int, expr: sp.Expr) -> bool:
        """By the judge of any discovery. The tolerance is 1%, or the noise if that is more."""
        law = self.laws(seed)[group]
        return is_recovered(law, law.parse(str(expr)), max(NOISY, self.noise * self.disparity))

    def has_the_constants(self, seed: int, expr: sp.Expr, own: dict[str, Array]) -> bool:
        """Whether as many constants differ as in the law, and they alone take the formula through every group.

        The formula's floats are refitted to rows without noise, as numbers that the groups share.
        """
        if len(own) != len(self.own):
            return False
        laws, floats = self.laws(seed)[:10], {}
        tables = [law.table(seed=1, rows=_ROWS_TO_JUDGE) for law in laws]
        template = _with_parameters(expr, floats)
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

    def verdict(self, seed: int, expr: sp.Expr, params: dict[str, Any]) -> tuple[bool, bool]:
        """Whether the first ten groups all have the law, and whether the right constants differ as well."""
        own = {name: values for name, values in params.items() if np.ndim(values)}
        members = (expr.xreplace({sp.Symbol(name): own[name][k] for name in own}) for k in range(min(self.groups, 10)))
        has_law = all(self.has_the_law(seed, group, member) for group, member in enumerate(members))
        return has_law, has_law and self.has_the_constants(seed, expr, own)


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
