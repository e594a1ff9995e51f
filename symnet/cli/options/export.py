"""The options of `symnet export`."""

from symnet.cli.options.common import Commands, add_command, add_formula


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "export",
        "write a formula as one self-contained C99 file",
        "symnet export 'a*exp(-k*t)' k=0.3 --name decay --out decay.c",
        "symnet export 'sqrt(x^2 + y^2)' --inputs y,x --jacobian --float",
        "symnet export fitted.symnet --saved",
    )
    add_formula(parser, "NAME=VALUE", "a constant's value; the other variables are the function's inputs")
    parser.add_argument("--saved", action="store_true", help="FORMULA is a file written by symnet.save")
    parser.add_argument("--name", help="the C function's name; default: that in 'NAME = FORMULA', or formula")
    parser.add_argument("--inputs", metavar="NAMES", help="their order, such as t,x; default: by name")
    parser.add_argument("--float", action="store_true", help="use float, not double")
    parser.add_argument("--full-range", action="store_true", help="slower code, in which no part overflows")
    parser.add_argument("--jacobian", action="store_true", help="write the derivatives by the inputs instead")
    parser.add_argument("--out", metavar="FILE", help="write here instead of to standard output")
