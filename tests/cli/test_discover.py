import json
import math

import pytest

ROWS = [(f"run {k}", 1 + k % 7, 2 + k / 4) for k in range(24)]
TABLE = "Bench 3\nsample;Mass (kg);speed;E\n" + "".join(f"{s};{m};{v};{m * v * v / 2}\n" for s, m, v in ROWS)


def test_the_inputs_are_the_columns_of_numbers(run):
    result = run("discover", "e", "--latex", "--front", data=TABLE.replace(".", ","))
    assert result.code == 0 and result.lines[0] == "e = Mass*speed**2/2"
    assert r"\frac" in result.lines[2] and result.lines[3].startswith("complexity")
    assert "'sample' was left out" in result.lines[1] and "the inputs are" in result.err


def test_named_inputs_units_and_json(run):
    units = [f"--unit={word}" for word in ("m=kg", "speed=m/s", "E=J")]
    result = run("discover", "E", "--inputs", "m,speed", "--column", "m=Mass", *units, "--json", data=TABLE)
    found = json.loads(result.out)
    assert (found["expr"], found["status"], found["rows"]) == ("m*speed**2/2", "exact", 24)


def test_categories_gaps_predictions_and_resuming(run, tmp_path):
    rows = [f"{k % 7 + 1},{'ab'[k % 2]},{3 * (k % 7 + 1) + 5 * (k % 2)}\n" for k in range(28)]
    table, new, out, saved = "x,site,y\n" + "".join(rows) + "4,,9\n", *(tmp_path / name for name in "abc")
    new.write_text("site,x\nb,10\na,\n")
    words = "--predict", str(new), "--out", str(out), "--max-evaluations", "600"
    result = run("discover", "y", "--json", *words, data=table)
    found = json.loads(result.out)
    assert (found["expr"], found["status"], found["rows_left_out"]) == ("5*site_b + 3*x", "exact", 1)
    assert [line.split(",")[2] for line in out.read_text().splitlines()] == ["predicted", "35", "nan"]
    saved.write_text(result.out)
    again = run("discover", "y", "--resume", str(saved), "--max-evaluations", "1", "--functions", "none", data=table)
    assert again.lines[0] == "y = 5*site_b + 3*x"
    assert "would write over" in run("discover", "y", "--predict", str(new), "--out", str(new), data=table).err


def test_a_level_called_none_is_no_missing_cell(run):
    rows = [f"{k % 7 + 1},{('Pt', 'none')[k % 2]},{3 * (k % 7 + 1) + 5 * (k % 2)}\n" for k in range(28)]
    result = run("discover", "y", "--json", "--max-evaluations", "600", data="x,catalyst,y\n" + "".join(rows))
    found = json.loads(result.out)
    assert (found["status"], found["rows_left_out"]) == ("exact", 0) and "catalyst" in found["expr"]


def test_differential_equations(run):
    table = "t,n\n" + "".join(f"{k / 4},{start * math.exp(-k / 4)}\n" for start in (5, 9) for k in range(20))
    result = run("discover", "--time", "t", "--max-evaluations", "300", data=table)
    assert result.lines[0] == "n' = -n"


def test_an_oscillation_with_dates_and_a_gap_is_simulated_and_plotted(run, tmp_path):
    rows = [f"2024-01-{day + 1:02},north,{'' if day == 7 else 3 * math.cos(day / 2)}\n" for day in range(31)]
    (tmp_path / "later.csv").write_text("day\n2024-02-10\n")
    files = ("--plot", tmp_path / "x.png", "--predict", tmp_path / "later.csv", "--out", tmp_path / "out.csv")
    options = ("--time", "day", "--order", "2", "--max-evaluations", "200", "--latex", "--front", *map(str, files))
    result = run("discover", *options, data="day,site,x\n" + "".join(rows))
    assert result.lines[0] == "x'' = -0.25*x" and "x'' = - 0.25 x" in result.lines and "complexity" in result.out
    heading, row = (line.split(",") for line in (tmp_path / "out.csv").read_text().splitlines())
    assert heading == ["day", "x_simulated", "x'_simulated"] and (tmp_path / "x.png").exists()
    assert float(row[1]) == pytest.approx(3 * math.cos(20), rel=1e-3)


@pytest.mark.parametrize(
    ("words", "table", "message"),
    [
        ((), TABLE, "name the one column"),
        (("power",), TABLE, "no column named 'power'"),
        (("E",), TABLE.replace(";3;", ";OVRFLW;", 1), "OVRFLW"),
        (("E", "--max-time", "-1"), TABLE, "above 0"),
        (("y",), "x (m),x (s),y\n1,2,3\n", "have one name"),
    ],
)
def test_bad_input(run, words, table, message):
    result = run("discover", *words, data=table)
    assert result.code == 2 and message in result.err


def test_a_form_with_a_constraint_and_a_start(run):
    words = "--form", "f(Mass)*speed^p", "--constraint", "f(u) >= 0", "--range", "u=0:20", "--start", "p=1.5"
    found = json.loads(run("discover", "E", *words, "--start", "f=Mass", "--json", data=TABLE).out)
    assert (found["functions"]["f"]["expr"], found["params"], found["status"]) == ("Mass/2", {"p": 2.0}, "exact")
    assert "as in c=2" in run("discover", "E", "--form", "f(Mass)", "--start", "Mass", data=TABLE).err


def test_one_formula_for_all_groups(run, tmp_path):
    rows = [f"{k % 3},{k // 3 + 1},{(2, 5, 7)[k % 3] * (k // 3 + 1) ** 2}\n" for k in range(30)]
    new, out = tmp_path / "new.csv", tmp_path / "out.csv"
    new.write_text("batch,x\n1,20\n")
    words = "--by", "batch", "--predict", str(new), "--out", str(out)
    result = run("discover", "y", *words, data="batch,x,y\n" + "".join(rows))
    assert result.lines[0] == "y = a*x**2" and result.lines[3].split() == ["1", "5", "10"]
    assert float(out.read_text().splitlines()[1].split(",")[2]) == pytest.approx(2000)
