"""The options of `symnet verify`."""

from symnet.cli.options.common import Commands, add_command, add_formula


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "verify",
        "check values and gradients against exact SymPy",
        "symnet verify 'x^2/y + sqrt(y)' x=-100:100 y=0.1:10",
        "symnet verify 'a*b' a=-5:5 b=-5:5 --ops paper --plot errors.png",
    )
    add_formula(parser, "NAME=LOW:HIGH", "a variable's range; default: -10:10")
    parser.add_argument("--plot", metavar="FILE", help="save a picture of the errors")
