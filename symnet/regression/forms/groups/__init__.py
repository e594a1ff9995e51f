"""`discover` with `by`: one formula for all groups, whose numbers are common or differ by group."""
