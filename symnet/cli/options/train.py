"""The options of `symnet train`."""

from symnet.cli.options.common import Commands, add_command, integer


def declare(commands: Commands) -> None:
    parser = add_command(
        commands,
        "train",
        "train an operator library from random weights",
        "symnet train --seed 7 --out my-units",
        "symnet eval 'a*b' a=6 b=7 --ops my-units",
    )
    parser.add_argument("--seed", type=integer, default=0, metavar="N", help="default: 0")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write the library to")
    parser.add_argument("--recipe", choices=["exact", "paper", "paper-e"], default="exact", help="default: exact")
