"""The figures printed in "CalcNet" (ICTAI 2019), Tables I to IV."""

# Table I: NAC, NALU, G-NAC, G-NALU.
OPERATOR_MSE = {
    "Interpolation": {
        "add": (3.601e-07, 3.442e-05, 1.591e-07, 3.256e-05),
        "sub": (9.065e-05, 7.827e-04, 6.767e-05, 4.033e-04),
        "mul": (5.2594, 0.628, 4.913, 0.308),
        "div": (8.745, 2.147, 6.241, 1.837),
        "square": (5.201, 1.189, 4.837, 1.097),
        "sqrt": (6.674, 0.999, 6.137, 0.998),
    },
    "Extrapolation": {
        "add": (7.511e-06, 9.679e-05, 3.764e-06, 7.809e-05),
        "sub": (1.177e-04, 9.152e-04, 0.523e-04, 5.148e-04),
        "mul": (10.559, 1.327, 7.263, 1.093),
        "div": (11.350, 2.181, 7.438, 1.977),
        "square": (19.3114, 3.246, 16.139, 2.830),
        "sqrt": (13.342, 2.748, 12.794, 1.431),
    },
}

# Table II: T1 to T7.
STEP_SHARES = {
    "Interpolation": {
        "CalcNet": (0.202, 0.234, 0.435, 0.127, 7.188e-08, 4.120e-06, 7.204e-08),
        "G-CalcNet": (0.232, 0.255, 0.428, 0.085, 3.695e-08, 4.104e-06, 3.711e-08),
    },
    "Extrapolation": {
        "CalcNet": (0.289, 0.341, 0.229, 0.140, 7.891e-07, 1.86e-06, 7.89e-07),
        "G-CalcNet": (0.195, 0.392, 0.265, 0.149, 5.12e-07, 7.12e-07, 5.12e-07),
    },
}

# Table III.
FORMULA_MSE = {
    "Interpolation": {"CalcNet": 5.011, "G-CalcNet": 4.305, "NALU-MLP": 11.045, "NAC-MLP": 12.438, "MLP": 15.129},
    "Extrapolation": {"CalcNet": 9.517, "G-CalcNet": 7.347, "NALU-MLP": 21.738, "NAC-MLP": 24.079, "MLP": 34.724},
}

# Table IV: Y1 to Y4, each a mean squared error and its standard deviation.
ROOT_MSE = {
    "CalcNet": ((11.324, 0.53), (11.861, 0.58), (11.506, 0.56), (11.137, 0.62)),
    "G-CalcNet": ((8.176, 0.51), (8.792, 0.57), (8.633, 0.55), (8.989, 0.60)),
}
