"""Covariances, intervals and bands beside those of SciPy, lmfit and statsmodels, and how often they cover the truth."""

import math
from collections.abc import Iterator
from typing import Any

import lmfit
import numpy as np
import statsmodels.api as sm
from scipy import odr, optimize, special, stats
from scipy.optimize import curve_fit

import symnet
from benchmarks.fit_speed import TEXT, decay

TRUTH, T = {"a": 3.0, "k": 0.7, "c": 0.5}, np.linspace(0, 5, 25)
MEAN, SIGMA = decay(T, **TRUTH), 0.03 * (1 + T / 3)
NOISE, LOGISTIC = "sqrt(s0^2 + (s1*y)^2)", "1/(1 + exp(-b0 - b1*t))"
COVARIANCE = np.outer(SIGMA, SIGMA) * np.exp(-abs(T - T[:, None]) / 0.5)
TIGHT = {"ftol": 1e-14, "xtol": 1e-14}


def _comparisons() -> Iterator[tuple[str, str, Any, Any]]:
    """What is compared, the peer, and the two sets of numbers."""
    random, new = np.random.default_rng(0), np.linspace(0, 6, 7)
    y = MEAN + SIGMA * random.normal(size=len(T))
    plain, known = (symnet.fit(TEXT, {"t": T}, y, TRUTH, sigma=sigma) for sigma in (None, SIGMA))
    start = list(TRUTH.values())
    yield "covariance", "`curve_fit`", plain.covariance, curve_fit(decay, T, y, start, **TIGHT)[1]
    yield "with `sigma`", "`curve_fit`", known.covariance, curve_fit(decay, T, y, start, SIGMA, True, **TIGHT)[1]

    peer = lmfit.Model(decay).fit(y, t=T, fit_kws=TIGHT, **TRUTH)
    own = [plain.chi2, plain.reduced_chi2, plain.r_squared]
    yield "χ², reduced χ², R²", "lmfit", own, [peer.chisqr, peer.redchi, peer.rsquared]
    ends, profiles = plain.interval(0.95, method="profile"), peer.conf_interval(sigmas=[0.95])
    own = [np.subtract(ends[name], plain.params[name]) for name in TRUTH]
    yield "profile intervals", "lmfit", own, [[p[0][1] - p[1][1], p[2][1] - p[1][1]] for p in profiles.values()]
    yield "confidence band", "lmfit", np.ptp(plain.band({"t": new}), 0) / 2, peer.eval_uncertainty(t=new, sigma=0.95)
    peer = lmfit.Model(decay).fit(y, lmfit.create_params(**TRUTH, half={"expr": "log(2)/k"}), t=T, fit_kws=TIGHT)
    yield "a half-life's error", "lmfit", plain.derived("log(2)/k").stderr, peer.params["half"].stderr

    result = symnet.fit("b0 + b1*t + b2*t^2", {"t": T}, y, weights=SIGMA**-2)
    peer = sm.WLS(y, np.vander(T, 3, increasing=True), weights=SIGMA**-2).fit()
    yield "linear intervals", "statsmodels WLS", list(result.interval().values()), peer.conf_int()
    own = [result.aic, result.bic, result.r_squared]
    yield "AIC, BIC, weighted R²", "statsmodels WLS", own, [peer.aic, peer.bic, peer.rsquared]
    yield "prediction band", "statsmodels WLS", result.band(kind="prediction"), peer.get_prediction().conf_int(True).T

    counts = random.poisson(20 * np.exp(-0.7 * T))
    result = symnet.fit("exp(b0 + b1*t)", {"t": T}, counts, loss="poisson")
    peer = sm.GLM(counts, sm.add_constant(T), sm.families.Poisson()).fit(tol=1e-14)
    own = [*result.params.values(), *result.covariance.flat, result.chi2, result.aic]
    theirs = [*peer.params, *peer.cov_params().flat, peer.deviance, peer.aic]
    yield "Poisson: values, covariance, deviance, AIC", "statsmodels GLM", own, theirs

    t = T + 0.05 * random.normal(size=len(T))
    result = symnet.fit(TEXT, {"t": t}, y, TRUTH, sigma=SIGMA, x_sigma=0.05)
    table, model = odr.RealData(t, y, sx=0.05, sy=SIGMA), odr.Model(lambda b, t: decay(t, *b))
    peer = odr.ODR(table, model, start, sstol=1e-15, partol=1e-15).run()
    own = [*result.params.values(), *result.covariance.flat, result.chi2]
    yield "`x_sigma`: values, covariance, χ²", "`scipy.odr`", own, [*peer.beta, *peer.cov_beta.flat, peer.sum_square]

    data = {"t": np.tile(T, 2), "y": np.append(y, 2 * MEAN + SIGMA * random.normal(size=len(T)))}
    result = symnet.fit(TEXT, data | {"run": np.repeat([0, 1], len(T))}, "y", TRUTH, by="run", shared="k")

    def both(_: Any, a0: float, k: float, c0: float, a1: float, c1: float) -> Any:
        return np.append(decay(T, a0, k, c0), decay(T, a1, k, c1))

    covariance = curve_fit(both, None, data["y"], [*start, 6, 1], **TIGHT)[1]
    yield "`shared`: a group's covariance", "`curve_fit`", result.covariance[0], covariance[:3, :3]


def _comparisons_of_likelihoods() -> Iterator[tuple[str, str, Any, Any]]:
    random, line, design = np.random.default_rng(0), "b0 + b1*t", sm.add_constant(T)
    y = random.multivariate_normal(1 + T, COVARIANCE)
    result, peer = symnet.fit(line, {"t": T}, y, covariance=COVARIANCE), sm.GLS(y, design, COVARIANCE).fit()
    own = [*result.params.values(), *result.covariance.flat, result.log_likelihood]
    likelihood = stats.multivariate_normal.logpdf(y, peer.fittedvalues, COVARIANCE)
    yield (
        "`covariance`: values, errors, likelihood",
        "statsmodels GLS",
        own,
        [*peer.params, *peer.normalized_cov_params.flat, likelihood],
    )

    result = symnet.fit(line, {"t": T}, y, sigma=0.05, priors={"b0": (0.9, 0.02), "b1": (1.1, 0.01)})
    posterior = np.linalg.inv(design.T @ design / 0.05**2 + (precision := np.diag([0.02**-2, 0.01**-2])))
    best = posterior @ (design.T @ y / 0.05**2 + precision @ [0.9, 1.1])
    own = [*result.params.values(), *result.covariance.flat]
    yield "`priors`: values, covariance", "closed form", own, [*best, *posterior.flat]

    result = symnet.fit(line, {"t": T}, y, constraints="b0 >= b1 + 0.2")
    slope = (1 + T) @ (y - 0.2) / ((1 + T) @ (1 + T))
    yield "`constraints`: values on the edge", "closed form", list(result.params.values()), [slope + 0.2, slope]

    fits = [symnet.fit(text, {"t": T}, y) for text in (line, f"{line} + b2*t^2")]
    row, (small, large) = symnet.compare(fits)[1], (sm.OLS(y, np.vander(T, size)).fit() for size in (2, 3))
    own = [row.aic, row.bic, row.likelihood_ratio, row.p_value, row.f_test_p_value]
    theirs = [large.aic, large.bic, *large.compare_lr_test(small)[:2], large.compare_f_test(small)[1]]
    yield "`compare`: AIC, BIC, tests", "statsmodels OLS", own, theirs

    t = np.linspace(0, 5, 200)
    y = random.normal(mean := decay(t, 3, 0.7, 0.1), np.hypot(0.02, 0.1 * mean))
    result = symnet.fit(TEXT, {"t": t}, y, TRUTH, sigma=NOISE)

    def misfit(point: Any) -> Any:
        mean = decay(t, *point[:3])
        return -stats.norm.logpdf(y, mean, np.hypot(point[3], point[4] * mean)).sum()

    tight = {"xatol": 1e-10, "fatol": 1e-13, "maxfev": 10_000, "maxiter": 10_000}
    peer = optimize.minimize(misfit, [3, 0.7, 0.1, 0.02, 0.1], method="Nelder-Mead", options=tight)
    own = [*result.params.values(), -result.log_likelihood]
    yield "a formula for `sigma`: values, likelihood", "`scipy.optimize.minimize`", own, [*peer.x, peer.fun]

    wins = random.binomial(20, special.expit(T - 2))
    result = symnet.fit(LOGISTIC, {"t": T}, wins, loss="binomial", trials=20)
    peer = sm.GLM(np.column_stack([wins, 20 - wins]), design, sm.families.Binomial()).fit(tol=1e-14)
    own = [*result.params.values(), *result.covariance.flat, result.chi2, result.aic, *np.ravel(result.band())]
    theirs = [*peer.params, *peer.cov_params().flat, peer.deviance, peer.aic, *peer.get_prediction().conf_int().T.flat]
    yield "binomial: values, covariance, deviance, AIC, band", "statsmodels GLM", own, theirs

    counts = random.negative_binomial(4, 4 / (4 + np.exp(4 - t / 2)))
    result = symnet.fit(f"exp({line})", {"t": t}, counts, loss="negative_binomial")
    peer = sm.NegativeBinomial(counts, sm.add_constant(t)).fit([4, -0.5, 0.25], "newton", disp=0)
    known = sm.GLM(counts, sm.add_constant(t), sm.families.NegativeBinomial(alpha=peer.params[2])).fit(tol=1e-14)
    own = [*result.params.values(), *result.covariance[:2, :2].flat, result.aic]
    yield (
        "negative binomial: values, covariance, AIC",
        "statsmodels",
        own,
        [*peer.params, *known.cov_params().flat, peer.aic],
    )


def agreement() -> Iterator[str]:
    yield "| quantity | peer | largest relative difference |\n|---|---|---|"
    for quantity, peer, own, theirs in (*_comparisons(), *_comparisons_of_likelihoods()):
        yield f"| {quantity} | {peer} | {abs(np.divide(own, theirs) - 1).max():.0e} |"


def _covers(ends: Any, truth: Any) -> Any:
    return (ends[0] <= truth) & (truth <= ends[1])


def _simulations(count: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """For each kind of fit, whether each simulation's interval held the truth, by quantity."""
    random, t, run = np.random.default_rng(0), np.tile(T, count), np.repeat(np.arange(count), len(T))
    mean, sigma, noise = np.tile(MEAN, count), np.tile(SIGMA, count), lambda: random.normal(size=len(t))
    counts = {"a": 60.0, "k": 0.7, "c": 10.0}
    cases = {
        "noise of unknown size": (t, mean + 0.05 * noise(), {}),
        "`sigma`": (t, mean + sigma * noise(), {"sigma": sigma}),
        "`weights`": (t, mean + sigma * noise(), {"weights": 7 / sigma**2}),
        "`sigma` and `x_sigma`": (t + 0.03 * noise(), mean + sigma * noise(), {"sigma": sigma, "x_sigma": 0.03}),
        "Poisson counts": (t, random.poisson(decay(t, **counts)), {"loss": "poisson"}),
        "Huber, heavy tails": (t, mean + 0.03 * random.standard_t(3, len(t)), {"loss": "huber"}),
    }
    for label, (x, y, options) in cases.items():
        result = symnet.fit(TEXT, {"t": x, "run": run}, y, by="run", progress=False, **options)
        truth = counts if options.get("loss") == "poisson" else TRUTH
        yield label, {name: _covers(ends, truth[name]) for name, ends in result.interval().items()}

    y, place, half = mean + 0.05 * noise(), {"t": [2.0]}, math.log(2) / TRUTH["k"]
    results = symnet.fit(TEXT, {"t": t, "run": run}, y, by="run", progress=False)
    singles, curve = [results[group] for group in results], decay(2.0, **TRUTH)
    profiles = [single.interval(method="profile") for single in singles]
    yield "profile likelihood", {name: [_covers(ends[name], TRUTH[name]) for ends in profiles] for name in TRUTH}
    measured = zip(singles, curve + 0.05 * random.normal(size=count), strict=True)
    yield "confidence band", {"t = 2": [_covers(single.band(place), curve) for single in singles]}
    yield (
        "prediction band",
        {"t = 2": [_covers(single.band(place, kind="prediction"), new) for single, new in measured]},
    )
    value, stderr = results.derived("log(2)/k")
    yield "derived", {"half-life": abs(value - half) <= stats.t.ppf(0.975, singles[0].dof) * stderr}


def coverage(count: int) -> Iterator[str]:
    yield f"| 95% intervals, in {count:,} simulations of {len(T)} points | cover the truth |\n|---|---|"
    for label, hits in _simulations(count):
        yield f"| {label} | {', '.join(f'{name} {np.mean(hit):.1%}' for name, hit in sorted(hits.items()))} |"


def _repeated(count: int, t: Any) -> dict[str, Any]:
    return {"t": np.tile(t, count), "run": np.repeat(np.arange(count), len(t))}


def _hits(result: Any, truth: dict[str, Any]) -> dict[str, Any]:
    """A fit that has failed has no interval, and so does not cover."""
    return {name: _covers(ends, truth[name]) for name, ends in result.interval().items()}


def _band_hits(result: Any, new: Any, **options: Any) -> Any:
    bands = (result[group].band({"t": [2.0]}, kind="prediction", **options) for group in result)
    return [_covers(band, value) for band, value in zip(bands, new, strict=True)]


def _simulations_of_likelihoods(count: int) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """As `_simulations`, with the number of values in each."""
    random, each = np.random.default_rng(0), {"by": "run", "progress": False}
    few, many = _repeated(count, T), _repeated(count, np.linspace(0, 5, 100))
    draws = random.multivariate_normal(MEAN, COVARIANCE, count)
    hits = [_hits(symnet.fit(TEXT, {"t": T}, y, TRUTH, covariance=COVARIANCE), TRUTH) for y in draws]
    yield "`covariance`", len(T), {name: [hit[name] for hit in hits] for name in TRUTH}

    truths = {"a": 3.0, "k": random.normal(0.7, 0.03, count), "c": random.normal(0.5, 0.02, count)}
    y = random.normal(decay(few["t"], 3, truths["k"][few["run"]], truths["c"][few["run"]]), 0.05)
    priors = {"k": (0.7, 0.03), "c": (0.5, 0.02)}
    yield (
        "`priors`, with the truth drawn from them",
        len(T),
        _hits(symnet.fit(TEXT, few, y, TRUTH, sigma=0.05, priors=priors, **each), truths),
    )
    yield (
        "the same, with noise of unknown size",
        len(T),
        _hits(symnet.fit(TEXT, few, y, TRUTH, priors=priors, **each), truths | {"noise": 0.05}),
    )

    truth = {"a": 3.0, "k": 0.7}
    means = np.append(decay(many["t"], 3, 0.7, 0), np.full(count, decay(2.0, 3, 0.7, 0)))
    y, new = np.split(random.normal(means, np.hypot(0.03, 0.05 * means)), [len(many["t"])])
    result = symnet.fit("a*exp(-k*t)", many, y, truth, sigma=NOISE, **each)
    hits_of_all = _hits(result, truth | {"s0": 0.03, "s1": 0.05}) | {"prediction band": _band_hits(result, new)}
    yield "a formula for `sigma`", 100, hits_of_all

    y, new = np.split(random.negative_binomial(5, 5 / (5 + 100 * means)), [len(many["t"])])
    result = symnet.fit("100*a*exp(-k*t)", many, y, truth, loss="negative_binomial", **each)
    yield (
        "negative binomial",
        100,
        _hits(result, truth | {"dispersion": 0.2}) | {"prediction band": _band_hits(result, new)},
    )

    odds = {"b0": -2.0, "b1": 1.0}
    result = symnet.fit(
        LOGISTIC, many, random.random(len(many["t"])) < special.expit(many["t"] - 2), odds, loss="binomial", **each
    )
    yield "yes or no", 100, _hits(result, odds)
    result = symnet.fit(
        LOGISTIC, few, random.binomial(200, special.expit(few["t"] - 2)), odds, loss="binomial", trials=200, **each
    )
    yield (
        "successes in 200 trials",
        len(T),
        _hits(result, odds) | {"prediction band": _band_hits(result, random.binomial(200, 0.5, count) / 200)},
    )

    table = few | {"A": decay(few["t"], 3, 0.7, 0), "B": 3 - decay(few["t"], 3, 0.7, 0)}
    for name in "AB":
        table[name] = np.where(random.random(len(few["t"])) < 0.3, math.nan, random.normal(table[name], 0.05))
    other = few | {"y": random.normal(decay(few["t"], 2, 1.4, 0), 0.05)}
    runs = [
        symnet.Experiment(["a*exp(-k*t)", "a - a*exp(-k*t)"], table, ["A", "B"]),
        symnet.Experiment("a*exp(-k*t)", other, "y", conditions={"a": "a2", "k": "2*k"}),
    ]
    yield "two experiments, with gaps", 60, _hits(symnet.fit(runs, start=truth | {"a2": 2}, **each), truth | {"a2": 2})

    doses = _repeated(count, [0, 2]) | {"mg": random.uniform(1, 2, 2 * count)}
    first, second = doses["mg"].reshape(-1, 2)[few["run"]].T
    y = random.normal(decay(few["t"], 3, 0.7, 0) * (first + second * np.exp(1.4) * (few["t"] >= 2)), 0.1)
    result = symnet.fit("mg*a*exp(-k*t)", few, y, truth, doses=symnet.Doses("mg", table=doses), **each)
    yield "doses", len(T), _hits(result, truth)

    pairs = (
        [symnet.fit(text, {"t": many["t"][:100]}, y) for text in ("a*t", "a*t + b")]
        for y in random.normal(many["t"]).reshape(count, -1)
    )
    rows = [symnet.compare(pair)[1] for pair in pairs]
    kept = {"likelihood ratio": [row.p_value > 0.05 for row in rows], "F": [row.f_test_p_value > 0.05 for row in rows]}
    yield "`compare` keeps a true simpler model at the 5% level", 100, kept


def coverage_of_likelihoods(count: int) -> Iterator[str]:
    yield f"| 95% intervals, in {count:,} simulations | values in each | cover the truth |\n|---|---|---|"
    for label, size, hits in _simulations_of_likelihoods(count):
        yield f"| {label} | {size} | {', '.join(f'{name} {np.mean(hit):.1%}' for name, hit in hits.items())} |"
