"""What `discover` gives back for trajectories."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from symnet.regression.dynamics.simulation import Simulation, Solver
from symnet.regression.dynamics.state_space import velocity_of
from symnet.regression.results import AnyFront
from symnet.regression.table import Array
from symnet.reporting.figures import FrontPanel, Panel, Series, draw
from symnet.reporting.notebook import Html, html_math, html_page, html_table, latex, latex_name
from symnet.reporting.text import as_text, plain, short

Rates = dict[sympy.Symbol, sympy.Expr]


def equation_text(state: sympy.Symbol, expr: sympy.Expr, orders: Mapping[sympy.Symbol, int], digits: int = 5) -> str:
    text = short(expr, digits)
    for velocity in (velocity_of(position) for position, order in orders.items() if order == 2):
        text = text.replace(as_text(velocity), velocity.name)
    return f"{state}' = {text}"


@dataclass(eq=False, repr=False)
class FoundSystem:
    """A system of differential equations that `discover` found.

    Attributes:
        rhs: `{state: derivative}`, as `symnet.ode` takes it. A state `x` of order 2 brings a further state `x'`.
        complexity: The number of columns, numbers and operators in all right-hand sides.
        loss: The mean squared error, in units of the noise and the model error that the chosen system leaves.
        description_length: In nats above that of the chosen system.
    """

    rhs: Rates
    complexity: int
    loss: float
    description_length: float
    _simulation: Simulation = field(kw_only=True)

    @property
    def expr(self) -> Rates:
        return self.rhs

    @property
    def order(self) -> dict[sympy.Symbol, int]:
        """The order of each measured state's equation."""
        return dict(self._simulation.orders)

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self.rhs, self._simulation)

    def simulate(self, times: Any = None, initial: Any = None, *, trajectory: int | None = None) -> dict[str, Array]:
        """Solve the equations with `symnet.ode`, and give each state's values by name.

        A value is NaN where the solution has blown up, or where the time is missing.

        Args:
            times: The times, or a table with the time and the inputs. By default, the rows that `discover` was given.
            initial: `{state: value}` at the earliest of the times. By default, the fitted initial values, which hold
                at the start of their trajectory.
            trajectory: The position of the trajectory whose initial values and inputs to take, if there were several.

        >>> import numpy as np, symnet
        >>> t = np.linspace(0, 4, 40)
        >>> found = symnet.discover({"t": t, "n": 3 * np.exp(-t / 2)}, time="t", max_evaluations=100)
        >>> found.simulate([0, 2], {"n": 10})["n"].round(3).tolist()
        [10.0, 3.679]
        """
        return self._solver.simulate(times, initial, trajectory)

    def predict(self, data: Any = None, initial: Any = None, *, trajectory: int | None = None) -> Array:
        """What `simulate` gives, as an array with a row for each time and a column for each measured state."""
        found = self.simulate(data, initial, trajectory=trajectory)
        return np.stack([found[state.name] for state in self.order], axis=-1)

    def _equations(self) -> Rates:
        """Without those that only say what a velocity is."""
        tops = (velocity_of(state) if order == 2 else state for state, order in self.order.items())
        return {top: self.rhs[top] for top in tops}

    def _lines(self, digits: int = 5) -> list[str]:
        return [equation_text(state, expr, self.order, digits) for state, expr in self._equations().items()]

    def _latex_sides(self, top: sympy.Symbol, expr: sympy.Expr, digits: int) -> tuple[str, str]:
        right, left = latex(expr, digits), f"{latex_name(top.name)}'"
        for state in (state for state, order in self.order.items() if order == 2):
            name, velocity = latex_name(state.name), velocity_of(state)
            right = right.replace(latex_name(velocity.name), f"{{{name}'}}")
            left = f"{name}''" if top == velocity else left
        return left, right

    def latex(self, digits: int = 4) -> str:
        """The equations in LaTeX, with their numbers rounded to `digits`. Several are an `aligned` environment."""
        sides = [self._latex_sides(top, expr, digits) for top, expr in self._equations().items()]
        if len(sides) == 1:
            return " = ".join(sides[0])
        return r"\begin{aligned} " + r" \\ ".join(map(" &= ".join, sides)) + r" \end{aligned}"

    def to_dict(self) -> dict[str, Any]:
        """In the types of JSON. The right-hand sides are text that `symnet.compile` can read."""
        numbers = {name: getattr(self, name) for name in ("complexity", "loss", "description_length")}
        return dict(plain({"rhs": {state.name: as_text(expr) for state, expr in self.rhs.items()}} | numbers))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_solver"}
        formulas = {name: state.pop(name) for name in ("rhs", "rivals") if name in state}
        return state | {"formulas": pickle.dumps(formulas), "_simulation": replace(self._simulation, tables=None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # SymPy would otherwise rearrange the formulas as it reads them.
        with sympy.evaluate(False):
            vars(self).update(pickle.loads(state.pop("formulas")), **state)

    def __repr__(self) -> str:
        return f"{self._short()}  (complexity {self.complexity}, loss {self.loss:.4g})"

    def _short(self) -> str:
        return ",  ".join(self._lines())

    def _typeset(self) -> Html:
        return html_math(self.latex())

    def _repr_latex_(self) -> str:
        return f"${self.latex()}$"


class SystemFront(AnyFront[FoundSystem]):
    """The best system of each complexity, simplest first. It prints as a table."""


@dataclass(eq=False, repr=False)
class SystemResult(FoundSystem):
    """The chosen system, and what is known about it.

    A pickled or copied result leaves the user's rows behind, so it cannot `plot`, and `simulate` needs the times.

    Attributes:
        front: The best system of each complexity.
        status: "consistent" if solutions of the equations follow the measurements to within what looks like noise, no
            equation is very long, and the data can tell a drive from the states. Otherwise "approximate".
        message: What was left out, and then the status as a sentence.
        noise: For each measured state, the typical standard deviation of its measurements.
        misfit: For each measured state, the size of the errors from one row to the next, over what the roughness of
            the measurements alone would leave. It is rough, and does not decide the status.
        rivals: For each equation, other right-hand sides that explain the trajectories about as well.
        evaluations: How many networks the search by mutation trained.
        stopped: Why the search ended: "settled", "budget" or "interrupted".
    """

    front: SystemFront
    status: str
    message: str
    noise: dict[sympy.Symbol, float]
    misfit: dict[sympy.Symbol, float]
    rivals: dict[sympy.Symbol, list[sympy.Expr]]
    evaluations: int
    stopped: str

    @property
    def initial(self) -> list[dict[sympy.Symbol, float]]:
        """For each trajectory, the fitted values of the states at its start."""
        return [dict(zip(self._simulation.states, row, strict=True)) for row in self._simulation.initial.tolist()]

    @property
    def start(self) -> list[float]:
        """For each trajectory, the time at which its `initial` values hold."""
        return list(self._simulation.starts.tolist())

    def to_frame(self) -> Any:
        """The front as a pandas DataFrame."""
        return self.front.to_frame()

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of each state with its simulation, and of the front. It is saved to `path` if given."""
        tables, time = self._simulation.kept_tables(), self._simulation.schema.inputs[0]

        def series(number: int, state: int) -> Series:
            def curve(times: Array) -> list[Array]:
                return [self._solver.solve(times, *self._simulation.fitted_start(number), tables[number])[state]]

            rows = tables[number][[0, 1 + state]]
            times, values = rows[:, ~np.isnan(rows).any(axis=0)]
            label = f"trajectory {number}" if len(tables) > 1 else None
            return Series(values, curve(times)[0], times, curve, label=label)

        xlabel = time.legend(time.symbols) or time.name
        panels = [
            Panel([series(number, state) for number in range(len(tables))], xlabel, symbol.name)
            for state, symbol in enumerate(self.order)
        ]
        points = [(system.complexity, system.loss) for system in self.front]
        front = FrontPanel(points, (self.complexity, self.loss), "mean squared error, in units of the noise")
        return draw([*panels, front], path, title=",  ".join(self._lines(4)))

    def to_dict(self) -> dict[str, Any]:
        def by_name(values: Mapping[sympy.Symbol, Any]) -> dict[str, Any]:
            return {state.name: value for state, value in values.items()}

        fields = {name: getattr(self, name) for name in ("status", "message", "start", "evaluations", "stopped")}
        fields |= {name: by_name(getattr(self, name)) for name in ("order", "noise", "misfit")}
        fields["initial"] = list(map(by_name, self.initial))
        fields["rivals"] = {state.name: list(map(as_text, exprs)) for state, exprs in self.rivals.items()}
        return dict(plain(super().to_dict() | fields | {"front": [system.to_dict() for system in self.front]}))

    def _rivals(self) -> list[tuple[sympy.Symbol, sympy.Expr]]:
        return [(state, expr) for state, exprs in self.rivals.items() for expr in exprs]

    def __repr__(self) -> str:
        rivals = [f"as good: {equation_text(*rival, self.order)}" for rival in self._rivals()]
        return "\n".join([*self._lines(), self.message, *rivals])

    def _repr_html_(self) -> str:
        rivals = [[html_math(" = ".join(self._latex_sides(*rival, 4)))] for rival in self._rivals()]
        return html_page(self._typeset(), self.message, html_table(["as good"], rivals) if rivals else "")
