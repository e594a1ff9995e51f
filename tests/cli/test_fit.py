import json
import math
from pathlib import Path

import pytest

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
    data = "x,y\n" + "".join(f"{x},{x * x * (1 + 0.002 * math.sin(x / 9))}\n" for x in range(1, 200))
    strict = run("fit", "y = x^2", "--repair", data=data)
    assert strict.code == 1 and "raise --tolerance" in strict.out
    assert fitted(run, "y = x^2", "--repair", "--tolerance", "0.01", data=data)["status"] == "unchanged"
