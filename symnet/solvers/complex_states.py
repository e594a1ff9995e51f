"""A differential equation with complex states, as one for their real and imaginary parts."""

from collections.abc import Sequence
from typing import Any

import sympy

from symnet.compiler.solvers.ode.system import Dose, Equations, Event


def in_parts(
    variables: Sequence[Any], equations: Equations, initial: Sequence[Any]
) -> tuple[list[Any], Equations, Any]:
    """The time and each state's two parts; their equations; and their initial values. Other symbols count as real."""
    time, *states = variables
    parts = [
        sympy.Dummy(f"{part}({state.name})", dummy_index=time.dummy_index + 1 + 2 * i + k, real=True)
        for i, state in enumerate(states)
        for k, part in enumerate(("re", "im"))
    ]
    others = sympy.Tuple(*equations.flat(), *initial).free_symbols.difference(variables)
    real = {symbol: sympy.Dummy(real=True) for symbol in others if symbol.is_Symbol and not symbol.is_real}
    joined = {state: re + sympy.I * im for state, re, im in zip(states, parts[::2], parts[1::2], strict=True)}
    back = {dummy: symbol for symbol, dummy in real.items()}

    def split(entries: Sequence[Any]) -> list[Any]:
        return [part.xreplace(back) for entry in entries for part in entry.xreplace(real | joined).as_real_imag()]

    events = [Event(kind, split([gap])[0], split(after)) for kind, gap, after in equations.events]
    doses = [Dose(times, split(amounts)) for times, amounts in equations.doses]
    return [time, *parts], Equations(split(equations.rhs), events, doses), split(initial)
