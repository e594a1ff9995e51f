"""`symnet draw`: a picture of a formula's graph."""

from argparse import Namespace
from collections import Counter

import symnet
from symnet.cli.exit_codes import ExitCode
from symnet.cli.formula import compile_formula
from symnet.cli.printing import print_json


def run(options: Namespace) -> ExitCode:
    net = compile_formula(options)
    symnet.draw(net, options.out)
    if options.json:
        print_json({"out": options.out, "nodes": Counter(kind for _, kind in net.dag.nodes(data="kind"))})
    else:
        print(f"Drew {len(net.dag)} nodes in {options.out}.")
    return ExitCode.OK
