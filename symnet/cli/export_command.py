"""`symnet export`: a formula as C."""

from argparse import BooleanOptionalAction, Namespace
from typing import Any

import symnet
from symnet.cli.exit_codes import ExitCode
from symnet.cli.formula import assigned_numbers, compile_formula, split_equation, variables
from symnet.cli.options import Commands, add_command, add_formula
from symnet.cli.printing import print_json
from symnet.errors import SymnetValueError
from symnet.trained_ops.files import replacing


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
    parser.add_argument(
        "--full-range",
        action=BooleanOptionalAction,
        help="compute in extended range always, or never (default: in the rows that need it)",
    )
    parser.add_argument("--jacobian", action="store_true", help="write the derivatives by the inputs instead")
    parser.add_argument("--out", metavar="FILE", help="write here instead of to standard output")


def _module(options: Namespace) -> Any:
    if not options.saved:
        constants = assigned_numbers(options.assignments, variables(compile_formula(options)), options.domain)
        inputs = [name.strip() for name in options.inputs.split(",")] if options.inputs else None
        return compile_formula(options, inputs=inputs, parameters=constants)
    if options.inputs:
        raise SymnetValueError("a saved module has its order of inputs already. Leave out --inputs")
    net = symnet.load(options.formula)
    for name, value in assigned_numbers(options.assignments, list(net.params), net.domain).items():
        net.params[name] = value
    return net


def run(options: Namespace) -> ExitCode:
    net = _module(options)
    name = options.name or (None if options.saved else split_equation(options.formula)[0]) or "formula"
    dtype = "float32" if options.float else "float64"
    source = symnet.to_c(
        net.jacobian() if options.jacobian else net, name=name, dtype=dtype, full_range=options.full_range
    )
    if options.out:
        with replacing(options.out) as scratch:
            scratch.write_text(source, encoding="ascii")
    if options.json:
        print_json({"name": name, "inputs": variables(net), "out": options.out, "source": source})
    else:
        print(f"Wrote {name}() to {options.out}.\n" if options.out else source, end="")
    return ExitCode.OK
