"""The options of `symnet roots`."""

from symnet.cli.options.common import Commands, add_command


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "roots",
        "find the roots of a polynomial of degree 1 to 4",
        "symnet roots 1 -14 63 -106 56",
        "symnet roots -1 0 0 1/8 --real",
    )
    parser.add_argument("coefficients", nargs="+", metavar="COEFFICIENT", help="highest degree first")
    parser.add_argument("--real", action="store_true", help="print only the real roots")
