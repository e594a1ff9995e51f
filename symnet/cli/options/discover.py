"""The options of `symnet discover`."""

from typing import Any

from symnet.cli.options.common import Commands, add_command, add_data, integer, restored

_REPEATED: dict[str, Any] = {"action": "append", "default": []}


def seconds(word: str) -> float:
    return float(restored(word))


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "discover",
        "find the formula behind a table, or the differential equations behind trajectories",
        "symnet discover period --data planets.csv --plot law.png",
        "symnet discover rate --data runs.csv --inputs T,c --sigma error --functions exp,log",
        "symnet discover --time t --data populations.csv",
    )
    parser.set_defaults(assignments=[])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="the column to explain; with --time, the states")
    parser.add_argument("--target", **_REPEATED, metavar="HEADING", help="the same")
    parser.add_argument("--inputs", **_REPEATED, metavar="NAMES", help="such as x,y; default: all columns of numbers")
    parser.add_argument("--time", metavar="HEADING", help="find differential equations in this column")
    parser.add_argument("--sigma", metavar="HEADING", help="the target's standard deviations: a column or a number")
    parser.add_argument("--weights", metavar="HEADING", help="relative weights, one over each row's variance")
    parser.add_argument("--unit", **_REPEATED, metavar="NAME=UNIT", help="for every column in use, such as v=m/s")

    group = parser.add_argument_group("search")
    group.add_argument("--functions", metavar="NAMES", help="those allowed, such as exp,sin, or none; default: all")
    group.add_argument("--max-size", type=integer, default=60, metavar="N", help="the largest complexity")
    group.add_argument("--max-time", type=seconds, metavar="SECONDS", help="default: 30")
    group.add_argument("--max-evaluations", type=integer, metavar="N", help="a budget that reproduces a run")
    group.add_argument("--seed", type=integer, default=0)
    group.add_argument("--jobs", type=integer, metavar="N", help="how many processes search; -1 is one for each core")

    group = parser.add_argument_group("results")
    group.add_argument("--front", action="store_true", help="print the best formula of each complexity too")
    group.add_argument("--latex", action="store_true", help="print the formula as LaTeX too")
    group.add_argument("--plot", metavar="FILE", help="save a picture of the formula and the front")
    add_data(parser)
