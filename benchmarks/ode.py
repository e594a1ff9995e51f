"""Differential equations: the IVP test set against SciPy, and many Lorenz systems against torchdiffeq and diffrax.

python -m benchmarks.ode CORPUS [--only test-set lorenz]

CORPUS is a folder with `ivp.jsonl`. Times are of the CPU, on one thread.
"""

import argparse
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch
from scipy import integrate

import symnet
from benchmarks.timing import machine, print_table

_T = sympy.Symbol("t")
_LORENZ_END, _LORENZ_TOLERANCE, _CHECKED_ROWS = 10.0, 1e-8, 8


def _cpu() -> float:
    """With the C compiler's."""
    return time.process_time() + sum(os.times()[2:4])


def _once(call: Callable[[], Any]) -> tuple[float, Any]:
    start = _cpu()
    result = call()
    return _cpu() - start, result


def _best(call: Callable[[], Any]) -> tuple[float, Any]:
    """What takes seconds is run once."""
    seconds, result = _once(call)
    for _ in range(min(5, int(1 / max(seconds, 1e-3)))):
        seconds = min(seconds, _once(call)[0])
    return seconds, result


def _problem_rows(row: dict[str, Any], tolerances: list[float]) -> Iterator[list[str]]:
    states = sympy.symbols(f"x0:{row['dim']}")
    rhs, reference, (start, end) = sympy.Matrix(row["rhs"]), np.array(row["reference"]), map(float, row["t_span"])
    slopes, jacobian = (
        sympy.lambdify([_T, states], own, "math", cse=True) for own in (list(rhs), rhs.jacobian(states).tolist())
    )

    def by_symnet(rtol: float, atol: float) -> Any:
        solution = symnet.ode(
            dict(zip(states, rhs, strict=True)), _T, initial=row["init"], start=start, rtol=rtol, atol=atol
        )
        return symnet.compile(sympy.Array(list(solution.values()))).fuse("native")

    def by_scipy(method: str, rtol: float, atol: float) -> Any:
        options = {"jac": lambda t, y: np.array(jacobian(t, y), float), "rtol": rtol, "atol": atol}
        return integrate.solve_ivp(slopes, (start, end), row["init"], method, **options).y[:, -1]

    def cell(call: Callable[[], Any]) -> str:
        seconds, found = _best(call)
        error = np.max(abs(np.asarray(found) - reference) / np.where(reference == 0, 1, abs(reference)))
        return f"{float(f'{1000 * seconds:.3g}'):g} ms, {error:.0e}"

    for rtol in tolerances:
        atol = row["atol_hint"] * rtol / 1e-10
        building, net = _once(functools.partial(by_symnet, rtol, atol))
        peers = (cell(functools.partial(by_scipy, method, rtol, atol)) for method in ("LSODA", "Radau"))
        yield [row["name"], f"{rtol:.0e}", cell(functools.partial(net, end)), *peers, f"{building:.1f} s"]


def _test_set(options: argparse.Namespace) -> None:
    problems = map(json.loads, (options.corpus / "ivp.jsonl").read_text().splitlines())
    print_table(
        "Time, and the worst state's relative error. SciPy has the exact Jacobian; atol is the hint times rtol/1e-10.",
        ["problem", "rtol", "symnet", "LSODA", "Radau", "symnet's compiling"],
        (line for problem in problems for line in _problem_rows(problem, options.rtol)),
    )


def _lorenz(x: Any, y: Any, z: Any, rho: Any) -> list[Any]:
    return [10 * (y - x), x * (rho - z) - y, x * y - 8 * z / 3]


def _in_torch(solve: Callable[[Any], Any], rho: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
    def gradient() -> Any:
        leaf = torch.tensor(rho, requires_grad=True)
        return torch.autograd.grad(solve(leaf).sum(), leaf)[0].numpy()

    return lambda: solve(torch.tensor(rho)).numpy(), gradient


def _torchdiffeq(method: str, rho: Any) -> Any:
    from torchdiffeq import odeint

    def slopes(_: Any, states: Any) -> Any:
        return torch.stack(_lorenz(*states, rho))

    times, first = rho.new_tensor([0, _LORENZ_END]), rho.new_ones(3, len(rho))
    return odeint(slopes, first, times, method=method, rtol=_LORENZ_TOLERANCE, atol=_LORENZ_TOLERANCE)[-1].T


def _diffrax(rho: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    term = diffrax.ODETerm(lambda _, states, rho: jax.numpy.stack(_lorenz(*states, rho)))
    options = {"stepsize_controller": diffrax.PIDController(_LORENZ_TOLERANCE, _LORENZ_TOLERANCE)}

    def solve(rho: Any) -> Any:
        # With one parameter, forward mode is its quickest way to a gradient.
        given = (term, diffrax.Dopri8(), 0.0, _LORENZ_END, None, jax.numpy.ones(3), rho)
        return diffrax.diffeqsolve(*given, adjoint=diffrax.ForwardMode(), **options).ys[-1]

    values, slopes = (jax.jit(jax.vmap(f)) for f in (solve, jax.jacfwd(lambda rho: solve(rho).sum())))
    return lambda: np.asarray(values(rho)), lambda: np.asarray(slopes(rho))


def _lorenz_reference(rho: float) -> list[float]:
    """The states, and the derivative of their sum by a complex step."""
    found = integrate.solve_ivp(
        lambda _, y: _lorenz(*y, rho + 1e-30j), (0, _LORENZ_END), np.ones(3, complex), "DOP853", rtol=1e-13, atol=1e-13
    ).y[:, -1]
    return [*found.real, found.imag.sum() / 1e-30]


def _many_systems(options: argparse.Namespace) -> None:
    *states, parameter = sympy.symbols("x y z rho")
    rho = np.random.default_rng(0).uniform(0, 28, options.rows)
    rhs = dict(zip(states, _lorenz(*states, parameter), strict=True))
    solution = symnet.ode(rhs, _T, initial=[1, 1, 1], rtol=_LORENZ_TOLERANCE, atol=_LORENZ_TOLERANCE)
    net = symnet.compile(sympy.Array(list(solution.values())), [parameter, _T])
    fused = net.fuse("native")
    contenders = {
        "symnet, native": _in_torch(lambda rho: fused(rho, _LORENZ_END), rho),
        "symnet, unfused": _in_torch(lambda rho: net(rho, _LORENZ_END), rho),
        **{
            f"torchdiffeq, {name}": _in_torch(functools.partial(_torchdiffeq, name), rho)
            for name in ("dopri5", "dopri8")
        },
        "diffrax, Dopri8": _diffrax(rho),
    }
    reference = np.array([_lorenz_reference(value) for value in rho[:_CHECKED_ROWS]])
    seconds, errors = {}, {}
    for name, calls in contenders.items():
        for call in calls if "torchdiffeq" not in name else ():
            call()
        seconds[name], found = zip(*map(_best, calls), strict=True)
        missed = abs(np.column_stack(found)[:_CHECKED_ROWS] - reference) / (1 + abs(reference))
        errors[name] = missed[:, :3].max(), missed[:, 3].max()
    base = np.min([taken for name, taken in seconds.items() if "torchdiffeq" in name], 0)
    print_table(
        f"{options.rows:,} Lorenz systems to t = {_LORENZ_END:g} at {_LORENZ_TOLERANCE:g}, with rho from 0 to 28.",
        [
            "solver",
            "ms",
            "times torchdiffeq's best",
            "error",
            "with gradient, ms",
            "times its best",
            "gradient's error",
        ],
        (
            [
                name,
                *(
                    c
                    for k in (0, 1)
                    for c in (f"{1000 * own[k]:.0f}", f"{base[k] / own[k]:.3g}", f"{errors[name][k]:.0e}")
                ),
            ]
            for name, own in seconds.items()
        ),
    )


def main() -> None:
    parts = {"test-set": _test_set, "lorenz": _many_systems}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rtol", nargs="+", type=float, default=[1e-6, 1e-10])
    parser.add_argument("--rows", type=int, default=4096)
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    print(machine())
    with tempfile.TemporaryDirectory() as os.environ["SYMNET_CACHE_DIR"]:
        for name in options.only:
            parts[name](options)


if __name__ == "__main__":
    main()
