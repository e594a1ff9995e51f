"""`discover` with a `form`: the search for the unknown functions in a formula that is partly known."""
