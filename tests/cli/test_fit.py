import csv
import json
import math
import re
import shlex
from pathlib import Path

import pytest

from symnet.fitting import progress

LINE = "time,y\n0,1\n1,3\n2,5\n3,7\n4,9\n"


def fitted(run, *words, **source):
    result = run("fit", *words, "--json", **source)
    assert result.code == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(
    ("words", "params"),
    [
        (["a*time + b", "--target", "y"], {"a": 2, "b": 1}),
        (["Y = -a*time + b", "a=-5", "--starts", "2"], {"a": -2, "b": 1}),
        (["y = 1.5*time + 0.5"], {"c0": 2, "c1": 1}),
        (["y = a*time + 0.5", "--floats"], {"a": 2, "c0": 1}),
        (["y = a*t + b", "--fix", "b=1", "--column", "t=time"], {"a": 2}),
        (["y = a*time + 1", "--bound", "a=-inf:1.5"], {"a": 1.5}),
        (["y = mean"], {"mean": 5}),
        (["y = mean", "--weights", "time"], {"mean": 7}),
    ],
)
def test_parameters(run, words, params):
    assert fitted(run, *words, data=LINE)["params"] == pytest.approx(params)


def test_standard_input_and_the_report(run):
    result = run("fit", "y = a*time + b", "--plot", "fit.png", stdin=LINE.encode())
    assert result.code == 0 and result.lines[0].startswith("y = ") and "a = 2 ± " in result.out
    assert "no column for a, b" in result.err
    assert Path("fit.png").read_bytes().startswith(b"\x89PNG")


def test_rows_with_an_empty_cell_are_left_out_and_counted(run):
    data = "Run 1\n\nnote;Time;y\n;0;1\n;0,5;\n;1,5;4\n;n/a;3\n;2;5\nTotal;4;13\n"
    result = run("fit", "y = a*time + b", "--json", data=data)
    report = json.loads(result.out)
    assert (report["rows"], report["rows_left_out"], report["params"]) == (3, 2, pytest.approx({"a": 2, "b": 1}))
    assert "left out 2 of 5 rows for an empty cell (first on line 5, column 'y')" in result.err


@pytest.mark.parametrize(
    ("words", "data", "message"),
    [
        (["a*time"], LINE, "--target"),
        (["y = a*time"], None, "--data"),
        (["z = a*time"], LINE, "no column named 'z'"),
        (["y = a*x + b"], LINE, "no column named 'a' or 'b' or 'x'"),
        (["y = a*times + x"], "time,x,y\n1,2,3", "Did you mean 'time'"),
        (["y = a*time"], "time,y\n", "no rows"),
        (["y = a*time"], "time,y\n1,\n2,", "every row has an empty cell"),
        (["y = a*time"], "time,y\n,1\n1,2\n\n2,inf", "line 5 of data.csv"),
        (["y = a*log(time - 1)"], LINE, "line 2 of data.csv"),
        (["y = a*time", "--repair"], LINE, "no column named 'a'"),
        (["y = time", "--repair", "--loss", "huber"], LINE, "--loss"),
    ],
)
def test_bad_input(run, words, data, message):
    result = run("fit", *words, data=data)
    assert (result.code, result.out) == (2, "") and message in result.err.splitlines()[-1]


@pytest.mark.parametrize("words", [["f = 3*m/r"], ["f = k*m/r", "k=3"]])
def test_repair(run, words):
    rows = [(1 + index % 7, 1 + index / 9) for index in range(40)]
    report = fitted(run, *words, "--repair", data="m,r,f\n" + "".join(f"{m},{r},{3 * m / r**2}\n" for m, r in rows))
    assert report["status"] == "repaired" and len(report["changes"]) == 1
    assert float(run("eval", report["expr"], "m=2", "r=100").out) == pytest.approx(6e-4)


def test_a_formula_beyond_repair_exits_with_1(run):
    data = "x,y\n" + "".join(f"{x / 10},{math.sin(x / 10)}\n" for x in range(1, 100))
    assert run("fit", "y = 2*x", "--repair", data=data).code == 1


@pytest.mark.parametrize(("bound", "slope"), [("a=1.5:5", 2), ("a=1.5:", 2), ("a=:0.5", 0.5), ("a=:-3", -3)])
def test_a_parameter_with_no_start_begins_inside_its_bound(run, bound, slope):
    assert fitted(run, "y = a*time + 1", "--bound", bound, data=LINE)["params"] == pytest.approx({"a": slope})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["y = 2.0*t + 1.0"], "no column named 't'"),
        (["y = a*t", "a=1"], "no column named 't'"),
        (["y = a*time", "--bound", "time=0:1"], "no parameter 'time'"),
        (["y = a*time", "--bound", "a=2"], "give --fix a=NUMBER"),
        (["y = a*time", "--starts", "0"], "--starts must be 1 or more"),
        (["y = a*time", "--fix", "a=nan"], "the value of a is nan"),
        (["y = a*time", "--tolerance", "0.1"], "--tolerance is for --repair"),
        (["y = time", "--repair", "--tolerance", "2"], "--tolerance is a relative error"),
    ],
)
def test_errors_speak_of_the_command_line(run, words, message):
    result = run("fit", *words, data=LINE)
    assert result.code == 2 and message in result.err


def test_a_value_that_hides_a_column_gets_a_remark(run):
    assert "column 'time' is not read" in run("fit", "y = a*time", "a=1", "--fix", "time=2", data=LINE).err


def test_repair_takes_a_tolerance(run):
    drift = [0.0003 * step for step in (3, -1, 4, 1, -5, 9, 2, -6, -5, 3)]
    data = "x,y\n" + "".join(f"{x},{x * x * (1 + drift[x // 20])}\n" for x in range(1, 200))
    strict = run("fit", "y = x^2", "--repair", data=data)
    assert strict.code == 1 and "raise --tolerance" in strict.out
    assert fitted(run, "y = x^2", "--repair", "--tolerance", "0.01", data=data)["status"] == "unchanged"


DECAYS = "run,t (s),y,dy\n" + "".join(
    f"{run},{t},{height * math.exp(-0.5 * t) + 0.01 * (-1) ** t},0.01\n"
    for run, height in (("=A", 2), ("B", 5))
    for t in range(8)
)


def test_the_page_shows_what_is_printed(run):
    page = (Path(__file__).parents[2] / "docs" / "guides" / "fit-command.md").read_text("utf-8")
    table, command = re.search(r"```console\n\$ cat decay.csv\n(.*?)\$ symnet (.*?)```", page, re.DOTALL).groups()
    Path("decay.csv").write_text(table)
    words, _, *shown = command.splitlines()
    result = run(*shlex.split(words))
    assert result.lines[1:] == shown and "skipped 1 of 6 rows" in result.err


def test_errors_intervals_and_derived_quantities(run):
    report = fitted(run, "y = a*time + b", "--sigma", "2", "--level", "0.6827", "--derive", "twice=2*a", data=LINE)
    assert report["stderr"]["a"] == pytest.approx(2 / 10**0.5) == report["derived"]["twice"]["stderr"] / 2
    assert report["interval"]["a"] == pytest.approx([2 - 2 / 10**0.5, 2 + 2 / 10**0.5], rel=1e-4)
    wider = fitted(run, "y = a*time + b", "--sigma", "2", "--x-sigma", "1", "--profile", data=LINE)
    assert wider["stderr"]["a"] == pytest.approx(8**0.5 / 10**0.5)
    assert sum(wider["interval"]["a"]) / 2 > 2.1
    assert fitted(run, "y = mean", "--loss", "poisson", data=LINE)["stderr"] == pytest.approx({"mean": 1})


def test_groups_are_printed_and_written_with_their_labels_as_text(run):
    words = ["fit", "y = a*exp(-k*t)", "--by", "run", "--sigma", "dy", "--derive", "tau = 1/k"]
    result = run(*words, "--out", "runs.csv", "--plot", "runs.svg", "--log", "y", data=DECAYS + "C,0,1,0.01\n")
    assert result.code == 1 and "2 of 3 groups converged" in result.out and "1 value for 2 parameters" in result.out
    rows = list(csv.DictReader(Path("runs.csv").read_text().splitlines()))
    assert [(row["run"], row["converged"]) for row in rows] == [("'=A", "True"), ("B", "True"), ("C", "False")]
    assert float(rows[1]["tau"]) == pytest.approx(2, rel=0.01) and "t (s)" in Path("runs.svg").read_text()
    report = fitted(run, *words[1:], "--shared", "k", data=DECAYS)
    assert report["params"]["k"] == pytest.approx(0.5, rel=0.01) and len(report["groups"]) == 2


def test_the_curve_and_its_bands_are_written(run):
    rows = list(csv.DictReader(run("fit", "y = a*time + b", "--sigma", "1", "--out", "-", data=LINE).lines))
    assert [float(row["fit"]) for row in rows] == pytest.approx([1, 3, 5, 7, 9])
    assert float(rows[2]["prediction_high"]) == pytest.approx(5 + 1.959964 * 1.2**0.5)


def test_a_complex_target_comes_in_two_columns(run):
    data = "w,re,im\n" + "".join(f"{w},{(z := 5 / (1 + 0.2j * w)).real},{z.imag}\n" for w in range(20))
    report = fitted(run, "re = R/(1 + 1j*w*tau)", "--imaginary", "im", "--plot", "z.png", data=data)
    assert report["params"] == pytest.approx({"R": 5, "tau": 0.2})


def test_a_name_that_loosely_matches_a_heading_gets_a_remark(run):
    data = "t,A (mm2),y\n1,7,2\n2,7,4\n3,7,6\n"
    assert "A is read from the column 'A (mm2)'" in run("fit", "y = A*t", data=data).err
    assert fitted(run, "y = A*t", "A=auto", data=data)["params"] == pytest.approx({"A": 2})


def test_weights_get_a_remark_and_a_pipe_no_progress(run, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_WITHOUT_BAR", -1)
    result = run("fit", "y = a*exp(-k*t)", "--weights", "dy", data=DECAYS)
    assert result.err.count("--sigma dy") == 1 and "evaluations" not in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sigma", "time"], "is 0 in line 2 of data.csv"),
        (["--sigma", "dy"], "no column named 'dy'"),
        (["--by", "run"], "no column named 'run'"),
        (["--by", "y", "--shared", "q"], "--shared names 'q'"),
        (["--shared", "a"], "Give --by too"),
        (["--x-sigma", "1"], "Give --sigma too"),
        (["--derive", "q/a"], "no real parameter q"),
        (["--level", "95"], "--level must lie between"),
    ],
)
def test_bad_options_are_named(run, words, message):
    result = run("fit", "y = a*time", *words, data=LINE)
    assert (result.code, result.out) == (2, "") and message in result.err


SPECIES = "t,A,B\n0,8,0\n1,4,\n2,,6\n3,1,7\n"
TWO_SPECIES = "A = a*2^(-t/h); B = a - a*2^(-t/h)"


def test_several_formulas_with_gaps_or_in_a_long_table(run):
    report = fitted(run, TWO_SPECIES, "--out", "fit.csv", data=SPECIES)
    assert (report["params"], report["dof"]) == (pytest.approx({"a": 8, "h": 1}), 4)
    rows = list(csv.DictReader(Path("fit.csv").read_text().splitlines()))
    assert float(rows[2]["A_fit"]) == pytest.approx(2) and rows[2]["A_residual"] in ("", "nan")
    long = "t,what,y\n0,A,8\n1,B,4\n2,B,6\n2,A,\n3,A,1\n"
    result = run("fit", TWO_SPECIES, "--output", "what", "--target", "y", "--plot", "fit.png", data=long)
    assert result.code == 0 and result.lines[1].startswith("B = ") and "h = 1 ± " in result.out


def test_doses_among_the_rows(run):
    data = "ID,TIME,AMT,DV\n1,0,80,.\n1,1,.,4\n1,2,40,.\n1,3,.,3\n2,0,20,\n2,1,0,1\n"
    words = [
        "DV = AMT/V*2^(-TIME/h)",
        "--doses",
        "AMT",
        "--subject",
        "ID",
        "--x",
        "TIME",
        "--plot",
        "fit.png",
        "--out",
        "fit.csv",
    ]
    assert fitted(run, *words, data=data)["params"] == pytest.approx({"V": 10, "h": 1})
    assert (
        "line 3 of data.csv has both a dose and a measurement"
        in run("fit", *words, data=data.replace("1,1,.,4", "1,1,5,4")).err
    )


def test_noise_priors_constraints_and_a_comparison(run):
    data = "x,y,n\n1,1,9\n2,5,9\n3,5,9\n4,8,9\n"
    mean = fitted(run, "y = m", "--sigma", "s", "s=1", data=data)["params"]
    assert mean == pytest.approx({"m": 4.75, "s": 6.1875**0.5})
    assert set(fitted(run, "y = a*x", "--sigma", "s*y", data=data)["params"]) == {"a", "s"}
    assert fitted(run, "y = m", "--sigma", "2", "--prior", "m=0+-1", data=data)["params"] == pytest.approx({"m": 2.375})
    share = fitted(run, "y = p", "--loss", "binomial", "--trials", "n", data=data)["params"]
    assert share == pytest.approx({"p": 19 / 36})
    Path("errors.csv").write_text("2,1,0,0\n1,2,0,0\n0,0,1,0\n0,0,0,1\n")
    mean = fitted(run, "y = m", "--covariance", "errors.csv", data=data)["params"]["m"]
    assert mean == pytest.approx((6 / 3 + 13) / (2 / 3 + 2))
    report = fitted(run, "y = a*x + b", "--constraint", "b > a", "--compare", "a*x", data=data)
    assert report["active_constraints"] == ["b > a"] and report["comparison"]["best"] == "a*x"
    assert (
        "no formula has a parameter 'c'"
        in run("fit", "y = a*x", "--compare", "b*x", "--prior", "c=1+-1", data=data).err
    )
