"""The one table of what the search may do, and how often it does it.

`python -m benchmarks.discovery.ablation` switches each entry off in turn, and shows which laws are then missed.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self, TypeVar

T = TypeVar("T")
Weights = Mapping[str, float]


@dataclass(frozen=True)
class Settings:
    """Each field maps names to relative weights, unless its comment in `DEFAULT` says otherwise. Names are unique."""

    rounds: Weights
    starts: Weights
    regressions: Weights
    transforms: Weights
    growing: Weights
    replacing: Weights
    rewriting: Weights
    factors: Weights
    products: Weights
    templates: Weights
    chances: Weights

    def sections(self) -> dict[str, Weights]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def with_weights(self, changes: Weights) -> Self:
        """A copy in which the named entries have other weights. A weight of 0 switches an entry off."""
        sections = self.sections()
        if unknown := set(changes).difference(*sections.values()):
            raise KeyError(f"the search has no setting {min(unknown)!r}")
        changed = {key: {name: changes.get(name, old) for name, old in each.items()} for key, each in sections.items()}
        return replace(self, **changed)


DEFAULT = Settings(
    # The kinds of round that follow the opening: `Planner` in search.py.
    rounds={"fresh": 30, "resume": 35, "sweep": 13, "change_variables": 22, "replace_functions": 18},
    # What a fresh round begins with: starts.py.
    starts={"regressions": 70, "linear": 10, "random_products": 15},
    # How many of each stepwise regression the start "regressions" fits, beside a power law.
    regressions={
        "polynomial": 1,
        "laurent_polynomial": 1,
        "rational": 2,
        "with_simple_functions": 1,
        "with_known_parts": 2,
        "trigonometric": 1,
        "quadratic_root": 1,
        "product_of_functions": 1,
        "sum_of_calls": 1,
    },
    # Functions of the target y that a round may fit in its place: transforms.py.
    transforms={
        "1/y": 3,
        "y^2": 3,
        "1/y^2": 1,
        "log(y)": 3,
        "log(1 - y)": 1.5,
        "logit(y)": 1.5,
        "probit(y)": 0.7,
        "exp(y)": 1,
        "sin(y)": 1,
        "tan(y)": 0.5,
    },
    # Mutations that make a formula longer: mutations.py.
    growing={
        "multiply_term": 18,
        "multiply_sum": 4,
        "replace_columns": 11,
        "replace_factor": 7,
        "add_product": 20,
        "add_function": 12,
        "shift_column": 7,
        "shift_everywhere": 2,
        "wrap": 6,
        "power_to_function": 12,
        "vary_exponent": 6,
    },
    # Mutations that put a new function in the place of a part. They are drawn along with both neighbouring groups.
    replacing={"replace_function": 14, "imitate_factors": 8, "sum_series": 8},
    # Mutations that prune a formula or write it another way.
    rewriting={
        "retrain": 3,
        "drop_term": 12,
        "drop_factor": 14,
        "change_power": 8,
        "swap_function": 12,
        "drop_signs": 5,
        "exp_to_power": 6,
        "swap_column": 2,
        "change_pivot": 5,
        "distribute": 8,
        "factor_out": 7,
        "complete_square": 6,
    },
    # Where a new factor comes from: templates.py.
    factors={
        "template": 70,
        "screened_function": 14,
        "screened_power": 12,
        "wave": 6,
        "reused_node": 10,
    },
    # Where a new product u comes from, unless it is taken from another formula by crossover.
    products={
        "screened_product": 55,
        "own_product": 15,
        "random_product": 30,
    },
    # The templates that are put around u. The numbers a, b and k are trained.
    templates={
        "1 + u": 14,
        "1 - u, positive": 7,
        "1 - u": 4,
        "1 - (1 + u)^p": 1,
        "exp(u)": 3,
        "exp(-u)": 5,
        "1 - exp(-u)": 5,
        "1 - exp(u)": 4,
        "1 + k*exp(-u)": 4,
        "1 + k*exp(u)": 2,
        "log(u)": 5,
        "log(1 + u)": 3,
        "1 + k*log(u)": 1,
        "log(1 - u)": 1.5,
        "tanh(u)": 2,
        "atan(u)": 1,
        "erf(u)": 1,
        "1 + k*erf(u)": 0.3,
        "cosh(u)": 1.5,
        "asin(u)": 1.5,
        "tan(u)": 1.5,
        "sin(u)": 2.5,
        "cos(u)": 2,
        "exp(-a*u) - exp(-b*u)": 2,
        "(1 - exp(-u))/(1 + k*exp(-u))": 1,
        "(1 + a*u)/(1 + b*u)": 2,
    },
    # Probabilities. Every other choice between two ways is a fair coin.
    chances={
        # That a fresh round fits a transform of the target, and that a sweep or a change of variables does.
        "transform": 0.4,
        "transform_too": 0.2,
        # That any of those first divides the target by the separable factors of a good formula.
        "divide_out": 0.6,
        # That a round polishes one of the best formulas: as a rule, once only noise is left, and on a large table.
        "polish": 0.05,
        "polish_finished": 0.2,
        "polish_large_table": 0.7,
        # That the search looks for an exact ratio of polynomials before a round, while no formula explains the data.
        "exact_ratio": 1.0,
        # That a round fits the best formula's own values, once only noise is left.
        "denoise": 0.8,
        # That errors near a change of the target's sign count as absolute ones.
        "absolute_near_zero": 0.8,
        # That a round trains real exponents of columns that have both signs.
        "real_powers_of_signed": 0.35,
        # That a regression leaves a column with a whole exponent outside, and that it divides by a known part.
        "column_outside": 0.7,
        "divide_by_part": 0.3,
        # That the monomials of a regression have negative powers too.
        "negative_powers": 0.35,
        # That a regression fits a ratio: with columns alone, and with further features.
        "ratio_of_polynomials": 0.7,
        "ratio_of_parts": 0.25,
        # That a sweep starts from a sum of two power laws instead of one.
        "two_power_laws": 0.35,
        # That a step's parent is chosen by its score more than by its length.
        "greedy_parent": 0.3,
        # That a step tries every template: in a round of the kind "sweep", when going on from a formula, and otherwise.
        "sweep_often": 0.7,
        "sweep_sometimes": 0.15,
        "sweep_rarely": 0.07,
        # That a new product is taken from another good formula: as a rule, and in a sweep.
        "crossover": 0.25,
        "crossover_in_sweep": 0.8,
        # That a mutation is applied to the outermost sum, whatever else the formula holds.
        "outermost_term": 0.25,
        # That a new term trains an exponent for every column, and that a new bracket trains its own.
        "train_all_exponents": 0.7,
        "train_bracket_exponent": 0.25,
        # That a new function f(u) starts with a weight of 1 in u, or becomes 1 + k*f(u) or f(u)/u.
        "unit_weight": 0.2,
        "one_plus_function": 0.25,
        "divide_by_argument": 0.45,
        # That a template is one of the user's own operators, if there are any.
        "own_operator": 0.4,
        # That its argument u starts with a minus sign, with a weight of 1, and with a number added to it.
        "negative_argument": 0.15,
        "unscaled_argument": 0.3,
        "shifted_argument": 0.3,
        # That each further argument is one that another call has, and otherwise that it is a number.
        "shared_argument": 0.2,
        "constant_argument": 0.6,
    },
)


class Sampler(random.Random):
    """A random generator that draws from the table, and keeps the names that it has drawn."""

    def __init__(self, seed: int, settings: Settings = DEFAULT) -> None:
        super().__init__(seed)
        self.settings = settings
        self.drawn: set[str] = set()

    def draw(self, weights: Weights) -> str:
        (name,) = self.choices(list(weights), list(weights.values()))
        self.drawn.add(name)
        return name

    def chance(self, name: str) -> bool:
        if happens := self.random() < self.settings.chances[name]:
            self.drawn.add(name)
        return happens

    def take_drawn(self) -> frozenset[str]:
        """The names that were drawn since the last call."""
        drawn, self.drawn = frozenset(self.drawn), set()
        return drawn

    def coin(self) -> bool:
        return bool(self.getrandbits(1))

    def sign(self) -> float:
        return 1.0 if self.coin() else -1.0

    def size(self, spread: float = 1.2) -> float:
        """A log-normal size for a new part, relative to what stands beside it. The median is 2/3."""
        return math.exp(self.gauss(-0.4, spread))

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def early_choice(self, ranked: Sequence[T]) -> T:
        """One of the items, more often an early one."""
        return ranked[int(len(ranked) * self.random() ** 2)]
