"""Likelihoods, priors, constraints and comparisons, against statsmodels, SciPy or closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import symnet

RANDOM = np.random.default_rng(1)
X = np.linspace(0, 4, 60)
DESIGN = sm.add_constant(X)
COVARIANCE = 0.04 * np.exp(-abs(X - X[:, None])) + 0.01 * np.eye(60)
LINE = pd.DataFrame({"x": X, "y": RANDOM.multivariate_normal(1 + 2 * X, COVARIANCE), "run": np.arange(60) // 35})
MEAN = 10 * np.exp(-X)
DECAY = {"x": X, "y": RANDOM.normal(MEAN, np.hypot(0.05, 0.1 * MEAN))}
NOISE, START = "sqrt(s0^2 + (s1*y)^2)", {"a": 1.2, "b": 1}


def values(named, names="ab"):
    return np.array([named[name] for name in names])


def test_a_covariance_gives_generalised_least_squares():
    result, peer = symnet.fit("a + b*x", LINE, "y", covariance=COVARIANCE), sm.GLS(LINE.y, DESIGN, COVARIANCE).fit()
    np.testing.assert_allclose(values(result.params), peer.params)
    np.testing.assert_allclose(result.covariance, peer.normalized_cov_params)
    assert result.log_likelihood == pytest.approx(
        stats.multivariate_normal.logpdf(LINE.y, result.predict(), COVARIANCE)
    )
    np.testing.assert_allclose(result.interval(method="profile")["b"], result.interval()["b"], rtol=1e-5)
    shuffled = pd.DataFrame(COVARIANCE).sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=1)
    assert symnet.fit("a + b*x", LINE, "y", covariance=shuffled).params == pytest.approx(result.params)


def test_a_covariance_with_groups_gaps_and_experiments():
    run = LINE.run.to_numpy()
    blocks = COVARIANCE * (run == run[:, None])
    peer = sm.GLS(LINE.y, np.column_stack([1 - run, run, X]), blocks).fit()
    grouped = symnet.fit("a + b*x", LINE, "y", covariance=blocks, by="run", shared="b")
    parts = [
        symnet.Experiment(f"a{n} + b*x", LINE[run == n], "y", covariance=blocks[run == n][:, run == n]) for n in (0, 1)
    ]
    joined = symnet.fit(parts)
    np.testing.assert_allclose([*grouped.params["a"], grouped.params["b"]], peer.params, rtol=1e-6)
    np.testing.assert_allclose(values(joined.params, ["a0", "a1", "b"]), peer.params)
    assert grouped.stderr["b"] == pytest.approx(peer.normalized_cov_params.iloc[2, 2] ** 0.5)
    assert grouped.aic == pytest.approx(joined.aic)

    pairs = {"u": X[::2], "v": X[1::2], "y": LINE.y.to_numpy()[::2], "z": np.r_[np.nan, LINE.y[3::2]]}
    kept = np.arange(60) != 1
    peer = sm.GLS(LINE.y[kept], DESIGN[kept], COVARIANCE[kept][:, kept]).fit()
    result = symnet.fit(["a + b*u", "a + b*v"], pairs, ["y", "z"], covariance=COVARIANCE)
    np.testing.assert_allclose(values(result.params), peer.params)


def misfit(point, y=DECAY["y"]):
    mean = point[0] * np.exp(-point[1] * X)
    return -2 * stats.norm.logpdf(y, mean, np.hypot(point[2], point[3] * mean)).sum()


def least(function, start):
    return optimize.minimize(
        function, start, method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12, "maxfev": 5000}
    )


@pytest.mark.parametrize("unit", [1, 1e-9])
def test_a_noise_formula_is_fitted_by_maximum_likelihood(unit):
    result, peer = (
        symnet.fit("a*exp(-k*x)", DECAY | {"y": unit * DECAY["y"]}, "y", sigma=NOISE),
        least(misfit, [10, 1, 0.05, 0.1]),
    )
    assert result.converged and list(result.params) == ["a", "k", "s0", "s1"]
    np.testing.assert_allclose(list(result.params.values()), peer.x * [unit, 1, unit, 1], rtol=1e-5)
    assert result.aic == pytest.approx(peer.fun + 8 + 120 * np.log(unit))
    low, high = result.band({"x": [0.0, 30]}, kind="prediction")
    assert (high - low)[1] == pytest.approx(2 * 2.0017 * result.params["s0"] * (60 / 58) ** 0.5, rel=1e-4)


def test_one_fitted_sigma_is_plain_least_squares():
    plain, fitted = symnet.fit("a + b*x", LINE, "y"), symnet.fit("a + b*x", LINE, "y", START | {"s": None}, sigma="s")
    assert fitted.params == pytest.approx(plain.params | {"s": plain.loss**0.5}) and fitted.dof == plain.dof
    for method in ("linear", "profile"):
        np.testing.assert_allclose(fitted.interval(method=method)["b"], plain.interval()["b"], rtol=1e-6)
    np.testing.assert_allclose(fitted.band(kind="prediction"), plain.band(kind="prediction"), rtol=1e-6)
    exact = np.sqrt(plain.chi2 / stats.chi2.ppf([0.975, 0.025], 58))
    np.testing.assert_allclose(fitted.interval()["s"], exact, rtol=0.025)
    assert fitted.aic == pytest.approx(plain.aic + 2) == symnet.compare([plain, fitted])[0].aic
    for shared in (["b", "s"], []):
        plain = symnet.fit("a + b*x", LINE, "y", START, by="run", shared=shared[:1])
        fitted = symnet.fit("a + b*x", LINE, "y", START | {"s": None}, sigma="s", by="run", shared=shared)
        assert fitted.converged
        np.testing.assert_allclose(fitted.interval()["a"], plain.interval()["a"], rtol=1e-5)


def test_a_term_of_the_noise_that_the_data_lack_ends_at_zero():
    y = MEAN * (1 + 0.1 * np.random.default_rng(2).normal(size=60) * np.exp(-X / 8))
    result, without = (symnet.fit("a*exp(-k*x)", {"x": X, "y": y}, "y", sigma=sigma) for sigma in (NOISE, "s1*y"))
    assert result.converged and result.params == pytest.approx(without.params | {"s0": 0}, abs=1e-5)
    assert result.interval()["s0"][0] == 0 < result.stderr["s0"] < 0.1


def test_a_row_that_is_matched_exactly_leaves_the_likelihood_no_maximum():
    result = symnet.fit("b*x", {"x": X, "y": X * (2 + 0.1 * np.cos(50 * X))}, "y", sigma=NOISE)
    assert not result.converged and "sigma sinks to 0 in row 0" in result.message


def test_each_output_has_its_own_noise_which_may_read_columns():
    data = {"x": X, "y": LINE.y, "z": DECAY["y"], "dz": np.hypot(0.05, 0.1 * MEAN)}
    result = symnet.fit(["a + b*x", "c*exp(-k*x)"], data, ["y", "z"], sigma={"y": "s", "z": "f*dz"})
    line, decay = symnet.fit("a + b*x", data, "y"), symnet.fit("c*exp(-k*x)", data, "z", sigma="dz")
    expected = line.params | decay.params | {"s": line.loss**0.5, "f": (decay.chi2 / 60) ** 0.5}
    assert result.params == pytest.approx(expected, rel=1e-6)
    with pytest.raises(symnet.SymnetError, match="needs sigma or the column 'dz'"):
        result.band({"x": [1.0]}, kind="prediction")


@pytest.mark.parametrize("most", [1, 30])
def test_binomial_agrees_with_logistic_regression(most):
    random = np.random.default_rng(most)
    trials = random.integers(1, most + 1, 60)
    wins = random.binomial(trials, special.expit(X - 2))
    data, options = (
        {"x": X, "n": trials, "y": wins if most > 1 else np.where(wins, "Yes", "no")},
        {"trials": "n"} if most > 1 else {},
    )
    result = symnet.fit("1/(1 + exp(-a - b*x))", data, "y", loss="binomial", **options)
    peer = sm.GLM(np.column_stack([wins, trials - wins]), DESIGN, sm.families.Binomial()).fit(tol=1e-13)
    np.testing.assert_allclose([values(result.params), values(result.stderr)], [peer.params, peer.bse], rtol=1e-6)
    assert result.converged and (result.chi2, result.aic) == pytest.approx((peer.deviance, peer.aic))
    np.testing.assert_allclose(np.transpose(result.band()), peer.get_prediction().conf_int(), rtol=1e-6)
    low, high = result.band({"x": [2.0]}, kind="prediction", trials=10)
    assert low <= 0.2 and high >= 0.8 and low * 10 % 1 == 0


def test_a_fit_that_presses_against_certainty_keeps_its_errors():
    share = symnet.fit("a*x", {"x": X}, X > 1.5, loss="binomial")
    counts = symnet.fit("a*x + b", {"x": X}, np.floor(X**2), {"a": 1, "b": 1}, loss="poisson")
    assert share.params["a"] == pytest.approx(0.25, rel=1e-4) and share.stderr["a"] > 0.001
    assert counts.params["b"] == pytest.approx(0, abs=1e-6) and counts.stderr["b"] > 0.01


def test_a_jump_has_an_error_with_a_fitted_sigma():
    y, start = (X > 2) + 0.2 * np.cos(50 * X), {"a": 0, "b": 1, "e": 1}
    plain, fitted = (symnet.fit("Piecewise((a, x < e), (b, True))", {"x": X}, y, start, sigma=s) for s in (None, "s"))
    assert fitted.stderr["e"] == pytest.approx(plain.stderr["e"], rel=0.05)


def test_outcomes_that_a_formula_separates_have_no_best_fit():
    for x in (X, np.r_[X[:29], 2, 2, X[31:]]):
        assert not symnet.fit("1/(1 + exp(-a - b*x))", {"x": x}, np.arange(60) >= 30, loss="binomial").converged


@pytest.mark.parametrize("size", [0.5, 300])
def test_negative_binomial_agrees_with_statsmodels(size):
    counts = np.random.default_rng(0).negative_binomial(2, 2 / (2 + size * np.exp(X / 2)))
    result = symnet.fit("exp(a + b*x)", {"x": X}, counts, loss="negative_binomial")
    peer = sm.NegativeBinomial(counts, DESIGN).fit(disp=0, method="newton", start_params=[np.log(size), 0.5, 0.5])
    np.testing.assert_allclose(list(result.params.values()), peer.params, rtol=1e-5)
    known = sm.GLM(counts, DESIGN, sm.families.NegativeBinomial(alpha=peer.params[2])).fit(tol=1e-13)
    np.testing.assert_allclose(values(result.stderr), known.bse, rtol=1e-5)
    assert result.converged and (result.aic, result.chi2) == pytest.approx((peer.aic, known.deviance), rel=1e-5)
    assert result.stderr["dispersion"] == pytest.approx(peer.bse[2], rel=0.01)


def test_counts_with_no_excess_variance_have_no_dispersion():
    data = {"x": X, "y": np.round(5 * np.exp(X / 2))}
    result, poisson = (symnet.fit("exp(a + b*x)", data, "y", loss=loss) for loss in ("negative_binomial", "poisson"))
    assert result.converged and result.at_bounds == ("dispersion",)
    assert result.params == pytest.approx(poisson.params | {"dispersion": 0})
    assert result.log_likelihood == pytest.approx(poisson.log_likelihood)


@pytest.mark.parametrize("loss", ["poisson", "negative_binomial", "binomial"])
def test_counts_of_weight_zero_are_left_out(loss):
    counts, is_used = np.random.default_rng(0).binomial(90, special.expit(X - 3 + np.cos(9 * X))), X < 3
    text, options = ("1/(1 + exp(-a - b*x))", {"trials": 90}) if loss == "binomial" else ("exp(a + b*x)", {})
    result = symnet.fit(text, {"x": X}, counts, {"a": 0, "b": 0.5}, weights=is_used, loss=loss, **options)
    cut = symnet.fit(text, {"x": X[is_used]}, counts[is_used], {"a": 0, "b": 0.5}, loss=loss, **options)
    assert result.stderr == pytest.approx(cut.stderr, rel=1e-5) and result.aic == pytest.approx(cut.aic)
    np.testing.assert_array_equal(*(each.band({"x": [1.0]}, kind="prediction") for each in (result, cut)))
    used, _, left_out = result.plot().axes[0].lines
    assert (len(used.get_xdata()), left_out.get_label(), left_out.get_xdata().min()) == (45, "weight 0", X[45])


def test_priors_give_the_posterior_of_a_linear_model():
    run = LINE.run.to_numpy()
    design, precision, mean = np.column_stack([1 - run, run, X]), np.diag([100, 100, 2500.0]), np.array([0.5, 0.5, 2.1])
    covariance = np.linalg.inv(design.T @ design / 0.04 + precision)
    best = covariance @ (design.T @ LINE.y / 0.04 + precision @ mean)
    priors = {"a": (0.5, 0.1), "b": (2.1, 0.02)}
    # A group that cannot be fitted takes no share of the prior on b.
    table = pd.concat([LINE, pd.DataFrame({"x": [1.0], "y": np.nan, "run": 2})])
    result = symnet.fit("a + b*x", table, "y", sigma=0.2, priors=priors, by="run", shared="b")
    np.testing.assert_allclose([*result.params["a"][:2], result.params["b"]], best, rtol=1e-6)
    np.testing.assert_allclose([*result.stderr["a"][:2], result.stderr["b"]], covariance.diagonal() ** 0.5)
    assert result.dof == 60

    one = symnet.fit("a + b*x", {"x": [1.0], "y": [3.0]}, "y", sigma=1, priors={"a": (0, 1), "b": (0, 1)})
    assert one.converged and one.params == pytest.approx({"a": 1, "b": 1}) and one.chi2 == pytest.approx(3)
    assert one.log_likelihood == pytest.approx(stats.norm.logpdf(1))


def test_sparse_groups_with_priors_need_a_shared_noise_which_is_unbiased():
    random = np.random.default_rng(0)
    y = random.normal(random.normal(size=(150, 1)), 0.3, (150, 2))
    data, options = {"y": y.ravel(), "id": np.arange(300) // 2}, {"by": "id", "priors": {"m": (0, 1)}}
    result = symnet.fit("m", data, "y", {"m": 0}, shared="noise", **options)
    marginal = least(lambda s: -stats.multivariate_normal.logpdf(y, cov=1 + s**2 * np.eye(2)).sum(), [0.3]).x[0]
    assert result.converged and result.params["noise"] == pytest.approx(marginal, rel=2e-3)
    assert result.stderr["m"][0] == pytest.approx((1 + 2 / marginal**2) ** -0.5, rel=0.01)
    priors = {"a": (1, 1), "b": (2, 1)}
    own = symnet.fit("a + b*x", LINE.assign(run=np.arange(60) < 2), "y", START, by="run", priors=priors)
    assert list(own.failures) == [True] and "Share noise" in own.failures[True] and np.isnan(own.params["a"][1])


def test_a_prior_on_a_formula_with_unknown_noise():
    result = symnet.fit("a + b*x", LINE, "y", priors={"log(b)": (0.6, 0.01)})

    def posterior(point):
        return (
            -2 * stats.norm.logpdf(LINE.y, DESIGN @ point[:2], point[2]).sum() + ((np.log(point[1]) - 0.6) / 0.01) ** 2
        )

    assert result.converged
    np.testing.assert_allclose(values(result.params, ["a", "b", "noise"]), least(posterior, [1, 2, 0.2]).x, rtol=1e-5)


def test_a_constraint_chooses_among_minima():
    x = np.linspace(0, 10, 80)
    y = 2 * np.exp(-((x - 3) ** 2)) + np.exp(-((x - 7) ** 2)) + 0.02 * np.random.default_rng(0).normal(size=80)
    for constraint, centres in (("c2 > c1", [3, 7]), ("c2 < c1", [7, 3])):
        result = symnet.fit("a1*exp(-(x - c1)^2) + a2*exp(-(x - c2)^2)", {"x": x}, y, constraints=constraint)
        assert result.converged and not result.active_constraints
        np.testing.assert_allclose(values(result.params, ["c1", "c2"]), centres, atol=0.03)


def test_a_constraint_that_holds_the_fit_back():
    result, tied = (
        symnet.fit("a + b*x", LINE, "y", constraints=["a > b", "0 < b < 5"]),
        symnet.fit("a + a*x", LINE, "y"),
    )
    assert result.converged and result.params["a"] > result.params["b"] == pytest.approx(tied.params["a"], rel=1e-6)
    assert result.active_constraints == ("a > b",) and "edge of a > b" in str(result)
    assert result.chi2 == pytest.approx(tied.chi2, rel=1e-6)
    for options in ({"by": "run"}, {"sigma": "s*y"}):
        curved = symnet.fit("a + b*x", LINE, "y", START, constraints="a^2 + b^2 <= 4", **options)
        radii = np.hypot(curved.params["a"], curved.params["b"])
        assert curved.converged and radii.max() <= 2 and radii.max() == pytest.approx(2, rel=1e-6)
    grouped = symnet.fit("a + b*x", LINE, "y", START, constraints="a > b", by="run", shared="b")
    assert grouped.converged and 0 < grouped.params["a"].min() - grouped.params["b"] < 1e-6
    assert "meets" in symnet.fit("a + b*x", LINE, "y", constraints=["a > b + 1", "b > a"]).message


def test_compare_agrees_with_statsmodels():
    fits = {text: symnet.fit(text, LINE, "y") for text in ("a + b*x + c*x^2", "b*x", "a + b*x")}
    table, large, small = symnet.compare(fits), sm.OLS(LINE.y, np.vander(X, 3)).fit(), sm.OLS(LINE.y, DESIGN).fit()
    row = table["a + b*x + c*x^2"]
    assert (row.aic, row.bic, row.against) == (pytest.approx(large.aic), pytest.approx(large.bic), "a + b*x")
    assert (row.likelihood_ratio, row.p_value) == pytest.approx(large.compare_lr_test(small)[:2])
    assert row.f_test_p_value == pytest.approx(large.compare_f_test(small)[1])
    assert table.best == min(fits, key=lambda text: fits[text].aic) and table.to_frame().weight.sum() == pytest.approx(
        1
    )
    assert json.loads(json.dumps(table.to_dict(), allow_nan=False))["fits"][1]["p_value"] is None
    worse = symnet.compare([fits["b*x"], symnet.fit("a + c*sin(9*x)", LINE, "y")])
    assert worse[1].against is None and "fits worse" in str(worse) and "<table>" in worse._repr_html_()
    for other, message in (({"data": LINE[1:]}, "different data"), ({"loss": "huber"}, "no likelihood")):
        with pytest.raises(symnet.SymnetError, match=message):
            symnet.compare([fits["b*x"], symnet.fit("b*x", **{"data": LINE, "target": "y"} | other)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": np.ones((60, 60))}, "not positive definite: given the values before it, row 1"),
        ({"covariance": -COVARIANCE}, "not positive definite: it gives row 0"),
        ({"covariance": np.tril(COVARIANCE)}, "not symmetric"),
        ({"covariance": X}, r"shape \(60, 60\)"),
        ({"covariance": COVARIANCE, "sigma": 1}, "Give only one"),
        ({"covariance": COVARIANCE, "by": "run"}, "links row 0 with row 35"),
        ({"covariance": COVARIANCE, "loss": "huber"}, "cannot take a covariance"),
        ({"sigma": "s*x"}, r"sigma \(s\*x\) is 0 in row 0"),
        ({"sigma": "0.1*(y - 5)"}, r"sigma \(0.1\*\(y - 5\)\) is -0.\d+ in row 0"),
        ({"sigma": "Run"}, "no column 'Run' for sigma.* mean 'run'"),
        ({"sigma": "error (m)"}, "sigma names no column"),
        ({"sigma": "s*y", "loss": "cauchy"}, "no likelihood"),
        ({"sigma": "s*y", "x_sigma": 1}, "no likelihood"),
        ({"loss": "binomial"}, "column 'y' is .* in row 0, but a yes/no target is 0 or 1"),
        ({"loss": "binomial", "trials": 3}, "between 0 and the number of trials"),
        ({"loss": "binomial", "trials": 30}, "whole numbers"),
        ({"loss": "binomial", "trials": 2.5}, "trials is 2.5 in row 0"),
        ({"trials": 3}, 'loss="binomial" too'),
        ({"loss": "negative_binomial", "sigma": 1}, "set their own errors"),
        ({"priors": {"q": (0, 1)}}, "no real parameter q"),
        ({"priors": {"a": (0, 0)}}, "deviation above 0"),
        ({"priors": {"a": (0, 1)}, "fixed": {"a": 1}}, "no parameter that is being fitted"),
        ({"priors": {"a": (0, 1)}, "loss": "huber"}, "Give sigma too"),
        ({"constraints": "a = b"}, "is an equation"),
        ({"constraints": "a + b"}, "no inequality"),
        ({"constraints": "a > x"}, "no real parameter x"),
        ({"constraints": "a > b", "start": {"a": 1, "b": 2}}, "a = 1.0, b = 2.0, breaks the constraint a > b"),
    ],
)
def test_bad_noise_priors_and_constraints_are_named(options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.fit("a + b*x", LINE, "y", **options)
