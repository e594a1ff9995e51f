"""Initial value problems. `expression` is the way in, `integration` the loop, and `sensitivity` the derivatives."""

from . import expression  # noqa: F401
