"""Forms whose unknown functions stand inside differential equations."""
