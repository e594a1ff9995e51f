"""The subcommands, their options and their help. Nothing here may import torch, SymPy or NumPy."""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import symnet
from symnet.errors import SymnetValueError

# No real argument holds a NUL. One in front of `-x^2` or `-1e3` stops argparse from taking it for an option.
_SHIELD = "\0"
_PATHS = ("data", "out", "plot", "ops")

_OVERVIEW = """\
examples:
  symnet eval 'a+b/c*sqrt(d)-e+f^2' a=1 b=-6 c=4 d=9 e=2 f=-7
  symnet fit 'a*exp(-k*t)' --data decay.csv --target y
  symnet roots 1 -14 63 -106 56
  symnet COMMAND --help

exit codes: 0 done; 1 a check, fit or training run failed; 2 bad input"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        message = message.replace(_SHIELD, "").replace(r"\x00", "")
        raise SymnetValueError(f"{message}. See {self.prog} --help")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Read a command line. Options may come anywhere; a formula or number may start with a minus sign."""
    parser = _Parser(prog="symnet", description=symnet.__doc__, epilog=_OVERVIEW)
    parser.add_argument("--version", action="version", version=f"symnet {symnet.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for declare in (_eval, _fit, _roots, _verify, _explain, _draw, _train):
        declare(commands)
    if argv and argv[0] == "--json":
        argv = [*argv[1:2], "--json", *argv[2:]]
    if not argv or argv[0] not in commands.choices:
        parser.parse_args(argv[:1])
    rest = iter(argv[1:])
    before_dashes = list(itertools.takewhile("--".__ne__, rest))
    words = [word if word == "-h" or _is_long_option(word) else _shielded(word) for word in before_dashes]
    options = commands.choices[argv[0]].parse_intermixed_args([*words, *map(_shielded, rest)])
    return argparse.Namespace(**{name: _restored(value, name in _PATHS) for name, value in vars(options).items()})


def _is_long_option(word: str) -> bool:
    return word.startswith("--") and word[2:].partition("=")[0].replace("-", "").isalpha()


def _shielded(word: str) -> str:
    return _SHIELD + word if word.startswith("-") else word


def _restored(value: Any, is_path: bool = False) -> Any:
    if isinstance(value, list):
        return list(map(_restored, value))
    if not isinstance(value, str):
        return value
    word = value.removeprefix(_SHIELD)
    # In an ASCII locale, Python hands over the bytes of θ or √ undecoded.
    return word if is_path else word.encode(errors="surrogateescape").decode(errors="replace")


def _command(commands: Any, name: str, module: str, summary: str, *examples: str) -> argparse.ArgumentParser:
    epilog = "examples:" + "".join(f"\n  {example}" for example in examples)
    description = f"{summary[0].upper()}{summary[1:]}."
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=description, epilog=epilog)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(module=module)
    return parser


def _add_formula(parser: argparse.ArgumentParser, assignments: str | None = None, meaning: str = "") -> None:
    parser.add_argument("formula", metavar="FORMULA", help="such as 'sqrt(x^2 + y^2)', in quotes")
    if assignments:
        parser.add_argument("assignments", nargs="*", default=[], metavar=assignments, help=meaning)
    group = parser.add_argument_group("compiling")
    group.add_argument("--domain", choices=["real", "complex"], help="default: real")
    group.add_argument("--ops", default="exact", help="exact (the default), paper, paper-e, or a folder made by train")
    group.add_argument("--no-rewrite", dest="rewrite", action="store_false", help="compute the formula as written")


def _add_data(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data file")
    group.add_argument("--data", metavar="FILE", help="a CSV-like or xlsx table with a header; - is standard input")
    group.add_argument(
        "--column", action="append", default=[], metavar="NAME=HEADING", help="the column that holds a variable"
    )
    group.add_argument("--header", metavar="NAMES", help="the columns' names, such as x,y, if the file has none")
    group.add_argument("--decimal", choices=["point", "comma"], help="the decimal mark, where 1,500 is ambiguous")
    group.add_argument("--encoding", help="such as cp1251; default: detected")
    group.add_argument("--sheet", help="a workbook's sheet; default: the first with the columns")


def _eval(commands: Any) -> None:
    parser = _command(
        commands,
        "eval",
        "eval_command",
        "compute a formula at one point, or for each row of a table",
        "symnet eval 'a+b/c*sqrt(d)-e+f^2' a=1 b=-6 c=4 d=9 e=2 f=-7",
        "symnet eval '-x^2*sin(t)' x=3 t=pi/4 --grad",
        "symnet eval 'sqrt(z)' z=-3+4j --domain complex",
        "symnet eval 'energy = m*g*h' g=9.81 --data drops.xlsx --out energies.csv",
        "cat drops.csv | symnet eval 'sqrt(2*g*h)' g=9.81",
    )
    _add_formula(parser, "NAME=VALUE", "a variable's value; the others come from the table")
    parser.add_argument("--grad", action="store_true", help="add the partial derivatives")
    parser.add_argument("--out", metavar="FILE", help="write here, all or nothing, instead of to standard output")
    _add_data(parser)


def _fit(commands: Any) -> None:
    parser = _command(
        commands,
        "fit",
        "fit_command",
        "fit a formula's parameters to a table, or repair its signs, exponents and factors",
        "symnet fit 'a*exp(-k*t)' k=0.1 --data decay.csv --target y",
        "cat decay.csv | symnet fit 'y = 2.0*exp(-0.1*t)'",
        "symnet fit 'force = m1*m2/r' --data pairs.csv --repair",
    )
    _add_formula(parser, "NAME=START", "a parameter's first guess; any other name with no column starts at 1")
    parser.add_argument("--target", metavar="HEADING", help="the column to match; or write 'HEADING = FORMULA'")
    parser.add_argument(
        "--fix", action="append", default=[], metavar="NAME=VALUE", help="a constant that is not to be fitted"
    )
    parser.add_argument(
        "--floats", action="store_true", help="fit numbers such as 2.0 too (the default if no parameter is named)"
    )
    parser.add_argument(
        "--bound",
        action="append",
        default=[],
        metavar="NAME=LOW:HIGH",
        help="a parameter's limits, such as k=0:5 or k=0:",
    )
    parser.add_argument("--weights", metavar="HEADING", help="a column of weights, one over each row's variance")
    parser.add_argument(
        "--loss",
        default="linear",
        choices=["linear", "huber", "soft_l1", "cauchy"],
        help="all but the first resist outliers",
    )
    parser.add_argument("--starts", type=_integer, default=1, metavar="N", help="how many first guesses to try")
    parser.add_argument("--repair", action="store_true", help="find the fewest changes that explain the data")
    parser.add_argument("--tolerance", metavar="ERROR", help="with --repair, a relative error that does not count")
    parser.add_argument("--plot", metavar="FILE", help="save a picture of the fit and its residuals")
    _add_data(parser)


def _roots(commands: Any) -> None:
    parser = _command(
        commands,
        "roots",
        "roots_command",
        "find the roots of a polynomial of degree 1 to 4",
        "symnet roots 1 -14 63 -106 56",
        "symnet roots -1 0 0 1/8 --real",
    )
    parser.add_argument("coefficients", nargs="+", metavar="COEFFICIENT", help="highest degree first")
    parser.add_argument("--real", action="store_true", help="print only the real roots")


def _verify(commands: Any) -> None:
    parser = _command(
        commands,
        "verify",
        "verify_command",
        "check values and gradients against exact SymPy",
        "symnet verify 'x^2/y + sqrt(y)' x=-100:100 y=0.1:10",
        "symnet verify 'a*b' a=-5:5 b=-5:5 --ops paper --plot errors.png",
    )
    _add_formula(parser, "NAME=LOW:HIGH", "a variable's range; default: -10:10")
    parser.add_argument("--plot", metavar="FILE", help="save a picture of the errors")


def _explain(commands: Any) -> None:
    parser = _command(
        commands,
        "explain",
        "explain_command",
        "show each step's value and error, and where NaN appears or digits cancel",
        "symnet explain 'sqrt(x+1) - sqrt(x)' x=1e15 --no-rewrite",
        "symnet explain 'log(h/m)' --data drops.csv",
    )
    _add_formula(parser, "NAME=VALUE", "a variable's value; the others come from the table")
    _add_data(parser)


def _draw(commands: Any) -> None:
    parser = _command(
        commands,
        "draw",
        "draw_command",
        "draw a formula's graph of units",
        "symnet draw 'a+b/c*sqrt(d)-e+f^2' --out graph.svg",
    )
    _add_formula(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="a name that ends in .svg, .png or .dot")


def _train(commands: Any) -> None:
    parser = _command(
        commands,
        "train",
        "train_command",
        "train an operator library from random weights",
        "symnet train --seed 7 --out my-units",
        "symnet eval 'a*b' a=6 b=7 --ops my-units",
    )
    parser.add_argument("--seed", type=_integer, default=0, metavar="N", help="default: 0")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write the library to")
    parser.add_argument("--recipe", choices=["exact", "paper", "paper-e"], default="exact", help="default: exact")


def _integer(word: str) -> int:
    try:
        return int(_restored(word))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number") from None
