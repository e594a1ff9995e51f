"""Recipes that train and certify units."""
