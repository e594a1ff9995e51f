"""How many laws come back when the special function in each is given as an operator, from 500 rows with 1% noise.

python -m benchmarks.discovery.operators
python -m benchmarks.discovery.operators --without      # the laws that the built-in functions can write
"""

import argparse
import time
from functools import partial
from unittest.mock import patch

import sympy as sp

import symnet
from benchmarks.discovery.judge import is_recovered
from benchmarks.discovery.laws import Law, Range
from symnet.regression import api
from symnet.regression.running import Budget, available_trainer
from symnet.reporting.text import short

u, v, w = sp.symbols("u v w")
OPERATORS = {
    "j0": sp.Lambda(u, sp.besselj(0, u)),
    "j1": sp.Lambda(u, sp.besselj(1, u)),
    "k0": sp.Lambda(u, sp.besselk(0, u)),
    "hill": sp.Lambda((u, v), u**2 / (v**2 + u**2)),
    "hill_n": sp.Lambda((u, v, w), u**w / (v**w + u**w)),
    "complement": sp.erfc,
    "softplus": sp.Lambda(u, sp.log(1 + sp.exp(u))),
    "langevin": sp.Lambda(u, sp.coth(u) - 1 / u),
    "lambert": sp.LambertW,
    "euler": sp.gamma,
    "theis": sp.Lambda(u, sp.expint(1, u)),
    "airy": sp.airyai,
    "elliptic": sp.elliptic_k,
    "lorentzian": sp.Lambda((u, v, w), w**2 / ((u - v) ** 2 + w**2)),
    "incomplete": sp.Lambda((u, v), sp.lowergamma(u, v) / sp.gamma(u)),
    "binding": sp.Lambda((u, v, w), (u + v + w - sp.sqrt((u + v + w) ** 2 - 4 * u * v)) / 2),
}
# Each search is given the operators that its law calls, and this one, which no law needs.
DECOY = {"decoy": sp.Lambda(u, sp.Si(u))}
TUNED = {
    "drum": ("2.5*j0(1.7*x)*y", {"x": (0, 8), "y": (1, 4)}),
    "promoter": ("4.2*hill(x, 3) + 0.6*z", {"x": (0.2, 12), "z": (0, 5)}),
    "airy_disc": ("7*(j1(2.3*r)/r)**2", {"r": (0.1, 4)}),
    "diffusion": ("1.8*complement(x/(2*sqrt(D*t)))", {"x": (0.1, 2), "D": (0.5, 2), "t": (1, 9)}),
    "soft_threshold": ("1.4*softplus(2.2*x - 3.1)", {"x": (-1, 4)}),
    "paramagnet": ("5.3*n*langevin(0.67*B/T)", {"n": (1, 3), "B": (0.5, 14), "T": (1, 4)}),
    "diode": ("0.8*lambert(3.5*V*R)/R", {"V": (0.05, 6), "R": (0.5, 5)}),
    "two_inputs": ("9*hill(a, 1.5)*hill(b, 40)", {"a": (0.2, 6), "b": (5, 150)}),
    "cooperative": ("3.3*hill_n(c, 25, 3.4) + 0.4", {"c": (2, 90)}),
    "weibull_mean": ("s*euler(1 + 1/k)", {"s": (1, 9), "k": (0.3, 4)}),
    "well": ("0.37*Q*theis(0.02*r**2/t)", {"Q": (1, 5), "r": (1, 20), "t": (2, 30)}),
    "two_modes": ("1.2*j0(2.4*r) + 0.7*j0(5.5*r) + 2", {"r": (0, 2)}),
    "resonance": ("6*lorentzian(f, 47, 3.5) + 0.8", {"f": (30, 65)}),
    "screened_line": ("3.1*q*k0(0.45*r)", {"q": (1, 5), "r": (0.1, 8)}),
    "pendulum": ("1.277*sqrt(L)*elliptic(m)", {"L": (0.2, 3), "m": (0.01, 0.98)}),
    "tight_binding": ("2.7*binding(E, S, 0.8)", {"E": (0.5, 6), "S": (0.2, 10)}),
    "damped_ring": ("4*j0(3.1*r)*exp(-0.6*t)", {"r": (0, 4), "t": (0, 4)}),
    "waiting_time": ("incomplete(k, 0.7*t)", {"k": (1, 5), "t": (1, 12)}),
    "caustic": ("2.2*airy(1.5 - 1.3*x) + 1.5", {"x": (0, 6)}),
    "magnet_with_background": ("2.4*langevin(1.9*H) + 0.11*H", {"H": (-8, 8)}),
    "front": ("12*complement(0.8*x - 1.1*t)", {"x": (0, 4), "t": (0.5, 3)}),
}
HELD_APART = {
    "two_sites": ("3*hill(c, 0.8) + 5*hill(c, 14)", {"c": (0.1, 40)}),
    "beats": ("2*j1(1.3*x) - 1.1*j1(3.7*x) + 3", {"x": (0, 5)}),
    "two_grains": ("1.5*langevin(6*H) + 4*langevin(0.5*H)", {"H": (0.05, 12)}),
    "leaky_well": ("0.6*Q*k0(r/B) + 0.9", {"Q": (1, 5), "r": (0.3, 5), "B": (1, 4)}),
    "enzyme_progress": ("2.2*lambert(4*exp(-0.9*t))", {"t": (0, 5)}),
    "channel": ("3.5*softplus(1.8*V)**2/L", {"V": (-2, 3), "L": (1, 5)}),
    "sphere_volume": ("1.9*R**2/euler(0.5*n + 1)", {"R": (1, 3), "n": (1, 9)}),
    "line_on_slope": ("4*lorentzian(x, 2.6, 0.4) + 0.5*x", {"x": (0.5, 6)}),
    "repressed": ("8*hill_n(a, 2, 2.8)/(1 + 0.3*b)", {"a": (0.4, 7), "b": (0, 9)}),
    "heated_slab": ("20 + 60*complement(1.6*x/sqrt(t))", {"x": (0, 2), "t": (0.5, 9)}),
}
PARTS = {"tuned": TUNED, "held-apart": HELD_APART}
CASES = TUNED | HELD_APART


def case(name: str) -> tuple[Law, dict]:
    """The law, written out, and the operators for its search."""
    text, ranges = CASES[name]
    names = {column: sp.Symbol(column) for column in ranges}
    written_out = str(sp.sympify(text, locals=OPERATORS | names))
    own = {called: operator for called, operator in OPERATORS.items() if f"{called}(" in text}
    return Law(name, written_out, {column: Range(*ends) for column, ends in ranges.items()}), own | DECOY


def is_elementary(law: Law) -> bool:
    """Whether the built-in functions can write it."""
    return {call.func for call in law.expr.atoms(sp.Function)} <= {sp.exp, sp.log, sp.coth, sp.erfc}


def search(law: Law, functions: dict | None, seconds: float, seed: int) -> tuple[bool, float]:
    """Whether the law is recovered, and the CPU seconds."""
    data, target = law.table(noise=0.01)
    start = time.process_time()
    with patch.object(api, "Budget", partial(Budget, clock=time.process_time)):
        result = symnet.discover(data, target, functions=functions, max_time=seconds, seed=seed, progress=False)
    spent = time.process_time() - start
    is_found = is_recovered(law, law.parse(str(result.expr)))
    cells = law.name, "yes" if is_found else "NO", f"{spent:.1f} s", result.evaluations, result.status
    print("   ", *cells, short(result.expr, 4)[:120], sep="  ", flush=True)
    return is_found, spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, help="take only these cases")
    parser.add_argument("--without", action="store_true", help="give no operators, and take the elementary laws")
    parser.add_argument("--seconds", type=float, default=10, help="of CPU time for each search")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    available_trainer()
    for part in options.part:
        cases = [case(name) for name in PARTS[part] if name in options.only]
        cases = [(law, None) for law, _ in cases if is_elementary(law)] if options.without else cases
        if runs := [search(law, functions, options.seconds, options.seed) for law, functions in cases]:
            recovered, seconds = map(sum, zip(*runs, strict=True))
            print(f"{part}: {recovered} of {len(runs)}, in {seconds / len(runs):.1f} CPU seconds each")


if __name__ == "__main__":
    main()
