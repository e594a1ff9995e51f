"""Fits of differential equations, from the start of the script to the answer, beside SciPy and CasADi.

    python -m benchmarks.kinetics CORPUS [--only near starts lynx drug] [--peers FILE]

CORPUS is a folder with `kinetics.jsonl` and `measured/lynx_hare.csv`. Each fit runs in a new process, which is forked
once all packages are imported. Times are of the CPU, the C compiler's included. `--peers` keeps the peers' results in
a file, so that they are run only once.
"""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
import os
import re
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch
from scipy import integrate, optimize, sparse

import symnet
from benchmarks.timing import machine, print_table

Row = dict[str, Any]
Params = dict[str, float]
TIME = sympy.Symbol("t")
# The peers get symnet's relative tolerance. They stop at a gain in χ² of about 0.01, as symnet does in a flat valley.
_RTOL, _ATOL, _FTOL, _DIFFERENCE = 1e-8, 1e-10, 1e-4, 1e-5
_FAILED = 1e6


@functools.cache
def parsed(text: str) -> Any:
    names = set(re.findall(r"\b[A-Za-z_]\w*", text)) - {"exp", "log", "sqrt"}
    return sympy.sympify(text, locals={name: sympy.Symbol(name) for name in names})


def equations(row: Row) -> tuple[list[Any], list[Any], list[Any]]:
    """The states, their derivatives and their initial values."""
    rhs, initial = ([parsed(row[key][state]) for state in row["rhs"]] for key in ("rhs", "initial"))
    return sympy.symbols(list(row["rhs"])), rhs, initial


def _column(row: Row, key: str) -> Any:
    return np.array([entry[key] for entry in row["parameters"].values()])


def by_symnet(row: Row, start: Params, **options: Any) -> Params:
    states, rhs, initial = equations(row)
    solution = symnet.ode(dict(zip(states, rhs, strict=True)), TIME, initial=initial)
    experiments = []
    for experiment in row["experiments"]:
        curves = dict(enumerate(experiment["curves"]))
        table = {key: [value for curve in curves.values() for value in curve[key]] for key in ("t", "y", "sigma")}
        table["curve"] = [f"c{number}" for number, curve in curves.items() for _ in curve["t"]]
        formulas = {f"c{number}": parsed(curve["formula"]).xreplace(solution) for number, curve in curves.items()}
        conditions = {name: parsed(value) for name, value in experiment["set"].items()}
        experiments.append(
            symnet.Experiment(formulas, table, "y", output="curve", sigma="sigma", conditions=conditions)
        )
    bounds = {name: (entry["low"], entry["high"]) for name, entry in row["parameters"].items()}
    return dict(symnet.fit(experiments, start=start, bounds=bounds, progress=False, **options).params)


def _by_solve_ivp(slopes: Any, first: Any, times: Any, rtol: float = _RTOL, atol: float = _ATOL) -> Any:
    found = integrate.solve_ivp(slopes, (0, times[-1]), first, "LSODA", times, rtol=rtol, atol=atol)
    return found.y if found.success else np.full((len(first), len(times)), math.nan)


def _by_odeint(slopes: Any, first: Any, times: Any) -> Any:
    found, report = integrate.odeint(
        slopes, first, [0, *times], rtol=_RTOL, atol=_ATOL, tfirst=True, mxstep=5000, full_output=True
    )
    return found[1:].T * (1 if "successful" in report["message"] else math.nan)


def residuals_of(row: Row, solve: Callable[..., Any]) -> Callable[[Any], Any]:
    """The weighted residuals as a function of the parameters, by `lambdify` and one of SciPy's solvers."""
    (states, rhs, initial), parameters = equations(row), sympy.symbols(list(row["parameters"]))
    conditions = sympy.symbols(list(row["experiments"][0]["set"]))
    slopes = sympy.lambdify((TIME, states, parameters, conditions), rhs, "math", cse=True)
    first = sympy.lambdify((parameters, conditions), initial, "math", cse=True)
    experiments = []
    for experiment in row["experiments"]:
        values = sympy.lambdify([parameters], [parsed(experiment["set"][name.name]) for name in conditions])
        formulas = [
            sympy.lambdify((states, parameters, conditions), parsed(c["formula"])) for c in experiment["curves"]
        ]
        times = np.unique([time for curve in experiment["curves"] for time in curve["t"]])
        experiments.append((values, times, list(zip(formulas, experiment["curves"], strict=True))))
    size = sum(len(curve["t"]) for experiment in row["experiments"] for curve in experiment["curves"])

    def residuals(point: Any) -> Any:
        p, parts = list(map(float, point)), []
        try:
            for values, times, curves in experiments:
                c = values(p)
                solution = solve(lambda t, y, c=c: slopes(t, y.tolist(), p, c), first(p, c), times)
                for formula, curve in curves:
                    found = formula(solution[:, times.searchsorted(curve["t"])], p, c)
                    parts.append((found - np.array(curve["y"])) / curve["sigma"])
        except (ArithmeticError, ValueError, TypeError):
            return np.full(size, math.nan)
        return np.concatenate(parts)

    return residuals


def judged(row: Row, params: Params | None) -> float:
    """χ² at these parameters, by SciPy at a tight tolerance. Infinite outside the bounds, or with no solution."""
    if params is None or not params.keys() >= row["parameters"].keys():
        return math.inf
    point = np.array([params[name] for name in row["parameters"]])
    if not ((_column(row, "low") * (1 - 1e-9) <= point) & (point <= _column(row, "high") * (1 + 1e-9))).all():
        return math.inf
    residuals = np.array([math.nan])
    with _at_most(10):
        residuals = residuals_of(row, lambda *problem: _by_solve_ivp(*problem, 1e-11, 1e-16))(point)
    return float(np.nan_to_num(residuals @ residuals, nan=math.inf))


class _OutOfTime(BaseException):
    pass


@contextlib.contextmanager
def _at_most(seconds: float) -> Iterator[None]:
    def interrupt(*_: Any) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGPROF, interrupt)
    try:
        # It repeats, since a solver in C may swallow the exception.
        signal.setitimer(signal.ITIMER_PROF, seconds, 0.05)
        yield
    except _OutOfTime:
        pass
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _least_squares(row: Row, residuals: Any, jacobian: Any, starts: list[Params], seconds: float) -> Params | None:
    """The best point that `least_squares` has met in that time, on the parameters' logarithms."""
    best: list[Any] = [math.inf, None]

    def on_logarithms(logs: Any) -> Any:
        found = residuals(np.exp(logs))
        if found @ found < best[0]:
            best[:] = found @ found, dict(zip(row["parameters"], np.exp(logs).tolist(), strict=True))
        return np.nan_to_num(found, nan=_FAILED).clip(-_FAILED, _FAILED)

    low, high = (np.log(_column(row, key)) for key in ("low", "high"))
    by_logarithms = (lambda logs: np.nan_to_num(jacobian(np.exp(logs)) * np.exp(logs))) if jacobian else "2-point"
    with _at_most(seconds):
        for start in starts:
            logs = np.log(list(start.values())).clip(low, high)
            optimize.least_squares(on_logarithms, logs, by_logarithms, (low, high), ftol=_FTOL, diff_step=_DIFFERENCE)
    found: Params | None = best[1]
    return found


def by_solve_ivp(row: Row, starts: list[Params], seconds: float) -> Params | None:
    return _least_squares(row, residuals_of(row, _by_solve_ivp), None, starts, seconds)


def by_odeint(row: Row, starts: list[Params], seconds: float) -> Params | None:
    return _least_squares(row, residuals_of(row, _by_odeint), None, starts, seconds)


def by_casadi(row: Row, starts: list[Params], seconds: float) -> Params | None:
    """CVODES with forward sensitivities."""
    import casadi

    (states, rhs, initial), parameters = equations(row), sympy.symbols(list(row["parameters"]))
    conditions = sympy.symbols(list(row["experiments"][0]["set"]))
    t, y, p, c = (casadi.SX.sym("v", len(own)) for own in ([TIME], states, parameters, conditions))

    def converted(formulas: list[Any]) -> Any:
        functions = {"exp": casadi.exp, "log": casadi.log, "sqrt": casadi.sqrt}
        function = sympy.lambdify((TIME, states, parameters, conditions), formulas, [functions], cse=True)
        return casadi.vertcat(casadi.SX(0, 1), *function(t, *(own.elements() for own in (y, p, c))))

    system = {"t": t, "x": y, "p": casadi.vertcat(p, c), "ode": converted(rhs)}
    first, point, parts = (
        casadi.Function("first", [p, c], [converted(initial)]),
        casadi.MX.sym("p", len(parameters)),
        [],
    )
    options = {"reltol": _RTOL, "abstol": _ATOL, "disable_internal_warnings": True, "show_eval_warnings": False}
    for experiment in row["experiments"]:
        values = converted([parsed(experiment["set"][name.name]) for name in conditions])
        given = casadi.Function("conditions", [p], [values])(point)
        times = np.unique([time for curve in experiment["curves"] for time in curve["t"]])
        solver = casadi.integrator("solver", "cvodes", system, 0, times, options)
        solution = solver(x0=first(point, given), p=casadi.vertcat(point, given))["xf"]
        for curve in experiment["curves"]:
            formula = casadi.Function("curve", [y, p, c], [converted([parsed(curve["formula"])])])
            found = (formula(solution[:, int(place)], point, given) for place in times.searchsorted(curve["t"]))
            parts.append((casadi.vertcat(*found) - np.array(curve["y"])) / np.array(curve["sigma"]))
    whole = casadi.vertcat(*parts)

    def numeric(expression: Any) -> Callable[[Any], Any]:
        function = casadi.Function("numeric", [point], [expression])

        def call(values: Any) -> Any:
            try:
                return function(values).full().squeeze()
            except RuntimeError:
                return np.full(expression.shape, math.nan).squeeze()

        return call

    jacobian = casadi.jacobian(whole, point, {"helper_options": {"enable_reverse": False}})
    return _least_squares(row, numeric(whole), numeric(jacobian), starts, seconds)


def _cpu_time() -> float:
    return time.process_time() + os.times().children_user + os.times().children_system


def _timed(function: Callable[..., Any], args: Any, options: Any, cache: str | None) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory() as empty, np.errstate(all="ignore"):
        os.environ["SYMNET_CACHE_DIR"] = cache or empty
        # LSODA and CVODES write about each failure.
        warnings.simplefilter("ignore")
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        start = _cpu_time()
        found = function(*args, **options)
        return _cpu_time() - start, found


def _in_new_process(function: Callable[..., Any], *args: Any, cache: str | None = None, **options: Any) -> Any:
    """The seconds and the result. Without `cache`, symnet's is empty."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_timed, function, args, options, cache).result()


def _peer(options: argparse.Namespace, key: str, function: Callable[..., Any], *args: Any) -> Any:
    known = json.loads(options.peers.read_text()) if options.peers and options.peers.exists() else {}
    if (key := f"{key}, {function.__name__}, seed {options.seed}") not in known:
        known[key] = _in_new_process(function, *args)
        if options.peers:
            options.peers.write_text(json.dumps(known))
    return known[key]


def _rows(options: argparse.Namespace) -> list[Row]:
    rows = [*map(json.loads, (options.corpus / "kinetics.jsonl").read_text().splitlines())]
    # The text is parsed before the clock starts, as a script would hold the formulas already.
    for row in rows:
        equations(row)
        for experiment in row["experiments"]:
            _ = [*map(parsed, (*experiment["set"].values(), *(curve["formula"] for curve in experiment["curves"])))]
    return [row for row in rows if not options.models or row["name"].split("_")[0] in options.models]


def _params(row: Row, point: Any) -> Params:
    return dict(zip(row["parameters"], point.clip(_column(row, "low"), _column(row, "high")).tolist(), strict=True))


def _near_starts(options: argparse.Namespace) -> None:
    peers = {"solve_ivp": by_solve_ivp, "odeint": by_odeint, "CasADi": by_casadi}
    names, lines, times, reached = ["symnet, empty cache", "symnet, warm cache", *peers], [], [], []
    for row in _rows(options):
        factors = 1.5 ** np.random.default_rng(options.seed).uniform(-1, 1, len(row["parameters"]))
        start = _params(row, _column(row, "best") * factors)
        with tempfile.TemporaryDirectory() as cache:
            results = [_in_new_process(by_symnet, row, start, cache=cache) for _ in range(2)]
        results += [_peer(options, f"near {row['name']}", peer, row, [start], options.cap) for peer in peers.values()]
        chi2 = [judged(row, params) for _, params in results]
        times.append([seconds for seconds, _ in results])
        reached.append([own <= row["chi2"] + 1 for own in chi2])
        cells = (f"{seconds:.2f} s, {own:.1f}" for seconds, own in zip(times[-1], chi2, strict=True))
        lines.append([row["name"].split("_")[0], f"{row['chi2']:.1f}", *cells])
    lines.append(["reach the published χ² + 1", "", *np.sum(reached, 0)])
    lines.append(["geometric mean", "", *(f"{statistics.geometric_mean(own):.2f} s" for own in np.transpose(times))])
    title = f"From a start within a factor of 1.5: the time and χ². Peers are stopped after {options.cap:g} s."
    print_table(title, ["model", "published χ²", *names], lines)


def _random_starts(options: argparse.Namespace) -> None:
    def lines() -> Iterator[list[str]]:
        for row in _rows(options):
            low, high = _column(row, "low"), _column(row, "high")
            shares = np.random.default_rng(options.seed).random((options.starts, len(low)))
            # Evenly over the decades, or over the range itself where it begins at 0.
            points = np.where(low > 0, low ** (1 - shares) * high**shares, high * shares)
            starts = [_params(row, point) for point in points]
            seconds, found = _in_new_process(by_symnet, row, starts[0], starts=len(starts), seed=options.seed)
            spent, other = _peer(options, f"{len(starts)} starts {row['name']}", by_solve_ivp, row, starts, seconds)
            cells = f"{seconds:.1f} s, {judged(row, found):.1f}", f"{spent:.1f} s, {judged(row, other):.1f}"
            yield [row["name"].split("_")[0], f"{row['chi2']:.1f}", *cells]

    title = f"From {options.starts} random starts, with an empty cache: the time and χ². SciPy gets symnet's time."
    print_table(title, ["model", "published χ²", "symnet", "solve_ivp"], lines())


def _lynx(options: argparse.Namespace) -> None:
    table = np.genfromtxt(options.corpus / "measured" / "lynx_hare.csv", delimiter=",", names=True)
    data, years = {name: table[name] for name in ("year", "hare", "lynx")}, table["year"]
    start = {"alpha": 0.5, "beta": 0.03, "gamma": 0.8, "delta": 0.03, "H0": 30.0, "L0": 4.0}
    (H, L, year), (*rates, H0, L0) = sympy.symbols("H L year"), sympy.symbols(list(start))

    def slopes(_: Any, y: Any, alpha: Any, beta: Any, gamma: Any, delta: Any) -> list[Any]:
        return [alpha * y[0] - beta * y[0] * y[1], delta * y[0] * y[1] - gamma * y[1]]

    def with_symnet(given: Any) -> float:
        rhs = dict(zip((H, L), slopes(year, (H, L), *rates), strict=True))
        model = tuple(symnet.ode(rhs, year, initial=[H0, L0], start=years[0]).values())
        return float(symnet.fit(model, data, ["hare", "lynx"], given, progress=False).chi2)

    def with_scipy(given: Any) -> float:
        def residuals(p: Any) -> Any:
            found = integrate.odeint(slopes, p[4:], years, (*p[:4],), rtol=_RTOL, atol=_ATOL, tfirst=True)
            return (found - np.column_stack((data["hare"], data["lynx"]))).ravel()

        return float(2 * optimize.least_squares(residuals, given).cost)

    def line(name: str, function: Callable[[Any], float], given: Any, repeats: int = 1) -> list[str]:
        runs = []
        for _ in range(repeats):
            begin, cost = _cpu_time(), function(given)
            runs.append(_cpu_time() - begin)
        return [name, f"{min(runs):.3f}", f"{cost:.6g}"]

    with tempfile.TemporaryDirectory() as os.environ["SYMNET_CACHE_DIR"], warnings.catch_warnings(action="ignore"):
        lines = [
            line("symnet, from a near start, with an empty cache", with_symnet, start),
            line("symnet, from a near start, once compiled", with_symnet, start, 5),
            line("least_squares and odeint, from a near start", with_scipy, list(start.values()), 5),
            line("symnet, with no start", with_symnet, None),
            line("least_squares and odeint, from all ones", with_scipy, np.ones(len(start))),
        ]
    print_table("Lotka and Volterra's equations and the lynx and hare pelts.", ["fit", "s", "sum of squares"], lines)


# Two compartments and a gut, with a dose every 12 hours. The last three parameters are shared.
_DRUG = {"ka": 1.2, "CL": 4.0, "V": 30.0, "Q": 6.0, "V2": 60.0}
_OWN, _DOSES, _AMOUNT = 3, (0, 12, 24, 36), 100
_SAMPLES = np.array([0.5, 1, 2, 4, 8, 11.5, 23.5, 35.5, 37, 38, 40, 48, 60, 72])
_DRUG_START = {"ka": 1.0, "CL": 3.0, "V": 40.0, "Q": 4.0, "V2": 40.0}


def _drug_slopes(_: Any, y: Any, ka: Any, CL: Any, V: Any, Q: Any, V2: Any) -> list[Any]:
    exchange = Q * (y[1] / V - y[2] / V2)
    return [-ka * y[0], ka * y[0] - CL * y[1] / V - exchange, exchange]


def _exact_drug(points: Any) -> Any:
    """The logarithms of the concentrations, for a row of parameters for each subject, by the matrix's eigenvalues."""
    matrices = np.array([_drug_slopes(0, np.eye(3), *point) for point in points])
    rates, vectors = np.linalg.eig(matrices)
    shares = vectors[:, 1] * np.linalg.inv(vectors)[:, :, 0]
    since = _SAMPLES[:, None] - _DOSES
    terms = shares[:, None, None] * np.exp(rates[:, None, None] * since.clip(0)[..., None]) * (since > 0)[..., None]
    return np.log(_AMOUNT * terms.sum((2, 3)).real / points[:, [2]])


def drug_by_symnet(measured: Any) -> list[list[float]]:
    states, parameters = sympy.symbols("gut central peripheral"), sympy.symbols(list(_DRUG), positive=True)
    rhs = dict(zip(states, _drug_slopes(TIME, states, *parameters), strict=True))
    amounts = symnet.ode(rhs, TIME, initial=[0, 0, 0], doses={_DOSES: {states[0]: _AMOUNT}})
    subjects = np.arange(len(measured))
    table = {"id": subjects.repeat(len(_SAMPLES)), "t": np.tile(_SAMPLES, len(measured)), "y": measured.ravel()}
    formula = sympy.log(amounts[states[1]] / parameters[2])
    found = symnet.fit(formula, table, "y", _DRUG_START, by="id", shared=list(_DRUG)[_OWN:], progress=False)
    return np.column_stack([np.broadcast_to(found.params[name], len(measured)) for name in _DRUG]).tolist()


def _drug_by_scipy(measured: Any, solve: Callable[..., Any]) -> list[list[float]]:
    """`least_squares` on logarithms, which is told the Jacobian's pattern, so that one takes five evaluations."""
    count = len(measured)

    def points(logs: Any) -> Any:
        own, shared = np.split(np.exp(logs), [count * _OWN])
        return np.column_stack([own.reshape(count, _OWN), np.tile(shared, (count, 1))])

    def subject(point: list[float]) -> Any:
        state, central = np.zeros(3), []
        for dose, end in zip(_DOSES, (*_DOSES[1:], _SAMPLES[-1] + 1), strict=True):
            times = np.append(_SAMPLES[(dose < _SAMPLES) & (end > _SAMPLES)], end) - dose
            found = solve(lambda t, y: _drug_slopes(t, y.tolist(), *point), np.add(state, (_AMOUNT, 0, 0)), times)
            state, central = found[:, -1], [*central, *found[1, :-1]]
        return np.log(np.array(central) / point[2])

    def residuals(logs: Any) -> Any:
        return (np.array([*map(subject, points(logs).tolist())]) - measured).ravel()

    blocks = sparse.block_diag([np.ones((len(_SAMPLES), _OWN))] * count)
    pattern = sparse.hstack([blocks, np.ones((measured.size, len(_DRUG) - _OWN))])
    first = np.log(list(_DRUG_START.values()))
    start = np.append(np.tile(first[:_OWN], count), first[_OWN:])
    found = optimize.least_squares(residuals, start, jac_sparsity=pattern, diff_step=_DIFFERENCE, ftol=1e-6)
    ends: list[list[float]] = points(found.x).tolist()
    return ends


def drug_by_solve_ivp(measured: Any) -> list[list[float]]:
    return _drug_by_scipy(measured, _by_solve_ivp)


def drug_by_odeint(measured: Any) -> list[list[float]]:
    return _drug_by_scipy(measured, _by_odeint)


def _drug(options: argparse.Namespace) -> None:
    def lines() -> Iterator[list[Any]]:
        for count in options.subjects:
            random = np.random.default_rng(options.seed)
            spread = 0.3 * random.normal(size=(count, len(_DRUG))) * (np.arange(len(_DRUG)) < _OWN)
            exact = _exact_drug(np.array(list(_DRUG.values())) * np.exp(spread))
            measured = exact + 0.1 * random.normal(size=exact.shape)
            with tempfile.TemporaryDirectory() as cache:
                results = {
                    f"symnet, {state} cache": _in_new_process(drug_by_symnet, measured, cache=cache)
                    for state in ("empty", "warm")
                }
            if count <= 100:
                for name, peer in (("solve_ivp", drug_by_solve_ivp), ("odeint", drug_by_odeint)):
                    results[name] = _peer(options, f"{count} subjects", peer, measured)
            for name, (seconds, points) in results.items():
                yield [count, name, f"{seconds:.2f}", f"{((_exact_drug(np.array(points)) - measured) ** 2).sum():.5f}"]

    title = "A drug in two compartments, with three parameters for each subject and two that are shared."
    print_table(title, ["subjects", "fit", "s", "sum of squares, by the closed form"], lines())


def main() -> None:
    parts = {"near": _near_starts, "starts": _random_starts, "drug": _drug, "lynx": _lynx}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", help="the first authors of the models to fit")
    parser.add_argument("--peers", type=Path, help="a file that keeps the peers' results")
    parser.add_argument("--cap", type=float, default=20, help="the most seconds for a peer, from a near start")
    parser.add_argument("--starts", type=int, default=100)
    parser.add_argument("--subjects", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    # The package imports its parts when they are first named.
    _ = symnet.fit, symnet.ode
    if "near" in options.only:
        import casadi  # noqa: F401
    print(machine())
    # The lynx comes last, since it is fitted in this process, which later forks would then find warm.
    for name in filter(options.only.__contains__, parts):
        parts[name](options)


if __name__ == "__main__":
    main()
