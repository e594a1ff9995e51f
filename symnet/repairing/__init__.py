"""`repair`: a search that starts at the user's formula and pays for each change."""
