"""The paper's layers, for use in any model."""

from symnet.trained_ops.layers import GNAC, GNALU, NAC, NALU

__all__ = ["GNAC", "GNALU", "NAC", "NALU"]
