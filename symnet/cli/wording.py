"""The library's advice, which names Python arguments, in the words of a command line."""

import re

# A space in a pattern also matches a line break, since explanations come wrapped.
_REWORDINGS = {
    r'(?:Compile with|Use) domain="complex"': "Use --domain complex",
    r"which rewrite=True does": "which leaving out --no-rewrite does",
    r"; for a function of your own pass functions=": "",
    r", or supply the derivative with functions=": "",
    r"Supply it with functions=\{.*?\}, or use \.rewrite\(\) to express it": "Express it",
    r"put a function in its place and define that with functions=": "express it in other functions",
    r"\b(ops must be|tolerance is a relative)": r"--\1",
    r"raise tolerance": "raise --tolerance",
    r"starts must be a count of 1 or more, or a list of dicts of values": "--starts must be 1 or more",
    r"call net\.params\['(.*?)'\]\.requires_grad_\(False\)": r"give --fix \1=NUMBER",
    r'Compile this one with trainable="units" and use fit': "Name its parameters, and leave out --repair",
}


def reworded(message: str) -> str:
    """`message` with options in place of Python's arguments.

    >>> reworded('The value is not real. Compile with domain="complex"')
    'The value is not real. Use --domain complex'
    """
    for pattern, replacement in _REWORDINGS.items():
        message = re.sub(pattern.replace(" ", r"\s+"), replacement, message)
    return message
