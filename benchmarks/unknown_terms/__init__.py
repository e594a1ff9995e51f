"""Unknown functions inside differential equations."""
