import json
import math
import pickle

import numpy as np
import pytest
from scipy import optimize, stats

import symnet

TEXT, TRUTH = "a*exp(-k*t) + c", {"a": 3.0, "k": 0.7, "c": 0.5}
T = np.linspace(0, 5, 25)
SIGMA = 0.03 * (1 + T / 3)
TIGHT = {"ftol": 1e-15, "xtol": 1e-15}


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


Y = decay(T, **TRUTH) + SIGMA * np.random.default_rng(0).normal(size=25)
DATA = {"t": T, "y": Y, "dy": SIGMA}


def fitted(**options):
    return symnet.fit(TEXT, DATA, "y", TRUTH, **options)


@pytest.mark.parametrize("sigma", [None, "dy", 0.05, 10 * SIGMA])
def test_covariance_chi2_and_intervals_are_scipys(sigma):
    size = np.broadcast_to(SIGMA if isinstance(sigma, str) else 1.0 if sigma is None else sigma, 25)
    values, covariance = optimize.curve_fit(decay, T, Y, [3, 0.7, 0.5], size, sigma is not None, **TIGHT)
    result, stderr = fitted(sigma=sigma), np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-5)
    np.testing.assert_allclose(result.correlation, covariance / np.outer(stderr, stderr), rtol=1e-5)
    assert result.chi2 == pytest.approx((((decay(T, *values) - Y) / size) ** 2).sum()) == 22 * result.reduced_chi2
    law = stats.t(22, values, stderr) if sigma is None else stats.norm(values, stderr)
    np.testing.assert_allclose(np.transpose(list(result.interval(0.9).values())), law.interval(0.9), rtol=1e-5)


def test_information_criteria_come_from_the_full_likelihood():
    plain, known = fitted(), fitted(sigma="dy")
    for result, sigma in ((plain, math.sqrt(plain.loss)), (known, SIGMA)):
        misfit = -2 * stats.norm.logpdf(result.residuals, 0, sigma).sum()
        assert (result.aic, result.bic) == pytest.approx((misfit + 6, misfit + 3 * math.log(25)))
    assert plain.r_squared == pytest.approx(1 - plain.loss / Y.var())


def test_a_straight_line_has_the_textbook_bands():
    result, line, x = symnet.fit("a + b*t", DATA, "y"), stats.linregress(T, Y), np.array([-1.0, 2, 9])
    variance, leverage = result.chi2 / 23, 1 / 25 + (x - T.mean()) ** 2 / (25 * T.var())
    for kind, extra in (("confidence", 0), ("prediction", 1)):
        expected = stats.t.interval(0.9, 23, line.intercept + line.slope * x, np.sqrt(variance * (leverage + extra)))
        np.testing.assert_allclose(result.band({"t": x}, 0.9, kind=kind), expected, rtol=1e-9)


def test_a_prediction_band_needs_the_new_rows_errors():
    result = fitted(sigma="dy")
    np.testing.assert_allclose(result.band(DATA, kind="prediction", sigma="dy"), result.band(kind="prediction"))
    with pytest.raises(symnet.SymnetError, match="needs sigma"):
        result.band({"t": [1.0]}, kind="prediction")


@pytest.mark.parametrize("sigma", [None, 0.3])
def test_at_a_profile_intervals_ends_the_best_fit_is_just_too_poor(sigma):
    result = fitted(sigma=sigma)
    rise = stats.f.ppf(0.95, 1, 22) * result.reduced_chi2 if sigma is None else stats.chi2.ppf(0.95, 1)
    for name, ends in result.interval(method="profile").items():
        assert ends[0] < result.params[name] < ends[1]
        for end in ends:
            assert fitted(sigma=sigma, fixed={name: end}).chi2 - result.chi2 == pytest.approx(rise, rel=1e-4)


def test_a_profile_interval_may_be_open_or_end_at_a_bound():
    result = symnet.fit("V*t/(K + t)", DATA, T / (1 + T / 40), sigma=0.5)
    assert 0 < result.interval(method="profile")["K"][0] < 40 and result.interval(method="profile")["K"][1] == math.inf
    assert fitted(bounds={"c": (0.49, 1)}).interval(method="profile")["c"][0] == 0.49


def test_a_derived_quantity_has_the_error_of_a_fit_in_its_terms():
    other = symnet.fit("a*2^(-t/half) + (top - a)", DATA, "y")
    for text, name in (("log(2)/k", "half"), ("a + c", "top")):
        assert fitted().derived(text) == pytest.approx((other.params[name], other.stderr[name]), rel=1e-6)


def test_what_inseparable_parameters_fix_together_has_a_finite_error():
    result = symnet.fit("a*b*exp(-k*t) + c", DATA, "y")
    assert result.converged and result.derived("a/b").stderr == math.inf
    assert result.derived("a*b").stderr == pytest.approx(fitted().stderr["a"])
    np.testing.assert_allclose(result.band(), fitted().band())


@pytest.mark.parametrize("height", [4, 300, 1e7])
def test_poisson_counts_are_fitted_by_their_likelihood(height):
    counts = np.random.default_rng(1).poisson(height * np.exp(-0.7 * T))
    result = symnet.fit("a*exp(-k*t)", {"t": T}, counts, loss="poisson")
    mean = result.predict()
    slopes = np.array([mean / result.params["a"], -T * mean])
    assert result.converged and abs(slopes @ (counts / mean - 1) * list(result.stderr.values())).max() < 1e-6
    np.testing.assert_allclose(result.covariance, np.linalg.inv(slopes / mean @ slopes.T), rtol=1e-8)
    assert result.aic == pytest.approx(4 - 2 * stats.poisson.logpmf(counts, mean).sum())


def test_errors_in_x_give_yorks_line():
    # Pearson's points with York's weights, and the solution of York et al., Am. J. Phys. 72, 367 (2004).
    x, y = [0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4], [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5]
    wx, wy = np.array([1e3, 1e3, 500, 800, 200, 80, 60, 20, 1.8, 1]), np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500])
    result = symnet.fit("a + b*x", {"x": x}, y, sigma=wy**-0.5, x_sigma=wx**-0.5)
    assert result.params == pytest.approx({"a": 5.4799, "b": -0.48053}, rel=2e-5)
    assert result.stderr == pytest.approx({"a": 0.2950, "b": 0.05799}, rel=2e-4)


def test_errors_in_x_are_a_fit_of_every_true_x():
    def residuals(point):
        return np.r_[(decay(point[3:], *point[:3]) - Y) / SIGMA, (point[3:] - T) / 0.1]

    expected, result = (
        optimize.least_squares(residuals, np.r_[3, 0.7, 0.5, T], **TIGHT),
        fitted(sigma="dy", x_sigma=0.1),
    )
    np.testing.assert_allclose(list(result.params.values()), expected.x[:3], rtol=1e-6)
    np.testing.assert_allclose(result.covariance, np.linalg.inv(expected.jac.T @ expected.jac)[:3, :3], rtol=1e-4)


def test_the_report_rounds_to_the_errors_and_flags_what_is_amiss():
    options = {"sigma": 1e-10, "fixed": {"c": 0}, "bounds": {"b": (1e-9, 1)}}
    result = symnet.fit("a*t + b + c", {"t": [-1, 0, 1]}, [-2e-9, 0, 2e-9], **options)
    assert [" ".join(line.split()) for line in str(result).splitlines()[:4]] == [
        "converged: 3 values, 1 degree of freedom",
        "a = (2.000 ± 0.071)e-09 95%: 1.861e-09 to 2.139e-09",
        "b = (1.000 ± 0.058)e-09 95%: 1.000e-09 to 1.113e-09 on a bound",
        "c = 0.0 fixed",
    ]
    assert "χ² 300, " in str(result) and "χ² is too large" in str(result)


def test_a_result_can_be_kept():
    result = fitted(sigma="dy")
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["covariance"] == result.covariance.tolist()
    assert result.to_frame().loc["k"].tolist() == [result.params["k"], result.stderr["k"], *result.interval()["k"]]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).band(), result.band())


def test_the_plot_has_names_bars_a_band_and_a_smooth_curve():
    result = symnet.fit(TEXT, {"t": T, "$U$ (V)": Y}, "$U$ (V)", sigma=SIGMA)
    upper, lower = result.plot(log="xy").axes
    assert (lower.get_xlabel(), upper.get_ylabel()) == ("t", r"\$U\$ (V)")
    assert (upper.get_xscale(), upper.get_yscale(), lower.get_yscale()) == ("log", "log", "linear")
    x, y = upper.lines[1].get_data()
    assert np.diff(np.log(x)).max() < 0.01
    np.testing.assert_allclose(y, result.predict({"t": x}))
    band, bars = upper.collections
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(result.band({"t": x}).high.max())
    np.testing.assert_allclose(np.ptp(np.array(bars.get_segments())[..., 1], 1), 2 * SIGMA)


def test_weights_that_are_named_like_errors_get_a_warning():
    with pytest.warns(UserWarning, match="Give such a column as sigma"):
        fitted(weights="dy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": np.where(np.arange(25) == 7, 0, 1)}, "sigma is 0 in row 7"),
        ({"sigma": "t"}, r"sigma \(column 't'\) is 0 in row 0"),
        ({"sigma": -1}, "sigma is -1"),
        ({"sigma": "error"}, "no column 'error'"),
        ({"sigma": [1, 2]}, r"shape \(2,\)"),
        ({"sigma": 1, "weights": T}, "only one"),
        ({"x_sigma": 1}, "Give sigma too"),
        ({"sigma": 1, "x_sigma": {"x": 1}}, "x_sigma names 'x'"),
        ({"sigma": 1, "x_sigma": -1}, "x_sigma is -1"),
        ({"sigma": 1, "loss": "poisson"}, "their own errors"),
    ],
)
def test_bad_errors_are_named(options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        fitted(**options)


def test_other_bad_input_is_named():
    for call, message in (
        (lambda: symnet.fit(TEXT, DATA | {"n": 3 - T}, "n", loss="poisson"), "column 'n' is -0.125 in row 15"),
        (lambda: fitted().interval(95), "between 0 and 1"),
        (lambda: fitted().derived("q/k"), "no real parameter q"),
        (lambda: fitted(loss="huber").interval(method="profile"), "no likelihood"),
        (lambda: fitted().plot(log="z"), "logarithmic axes"),
    ):
        with pytest.raises(symnet.SymnetError, match=message):
            call()
