import json
import math

import pytest

ROWS = [(f"run {k}", 1 + k % 7, 2 + k / 4) for k in range(24)]
TABLE = "Bench 3\nsample;Mass (kg);speed;E\n" + "".join(f"{s};{m};{v};{m * v * v / 2}\n" for s, m, v in ROWS)


def test_the_inputs_are_the_columns_of_numbers(run):
    result = run("discover", "e", "--latex", "--front", data=TABLE.replace(".", ","))
    assert result.code == 0 and result.lines[0] == "e = Mass*speed**2/2"
    assert r"\frac" in result.lines[2] and result.lines[3].startswith("complexity")
    assert "'sample') is left out" in result.err and "the inputs are" in result.err


def test_named_inputs_units_and_json(run):
    units = [f"--unit={word}" for word in ("m=kg", "speed=m/s", "E=J")]
    result = run("discover", "E", "--inputs", "m,speed", "--column", "m=Mass", *units, "--json", data=TABLE)
    found = json.loads(result.out)
    assert (found["expr"], found["status"], found["rows"]) == ("m*speed**2/2", "exact", 24)


def test_differential_equations(run):
    table = "t,n\n" + "".join(f"{k / 4},{start * math.exp(-k / 4)}\n" for start in (5, 9) for k in range(20))
    result = run("discover", "--time", "t", "--max-evaluations", "300", data=table)
    assert result.lines[0] == "n' = -n"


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
