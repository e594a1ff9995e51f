"""How often a search recovers a known law from data."""
