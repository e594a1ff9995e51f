"""`symnet.verify`: a module's values and derivatives against the oracle's."""
