"""The native back end: a C kernel per formula, and one driver that runs kernels on tensors."""
