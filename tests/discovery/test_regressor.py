import pickle

import numpy as np
import pandas as pd
import sympy as sp
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import symnet


@parametrize_with_checks([symnet.SymbolicRegressor(max_evaluations=100)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_data_frame_names_the_formula():
    X = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (60, 2)), columns=["m", "v"])
    model = symnet.SymbolicRegressor().fit(X, X.m * X.v**2)
    assert model.expr_ == sp.Symbol("m") * sp.Symbol("v") ** 2
    assert pickle.loads(pickle.dumps(model)).predict(pd.DataFrame({"m": [-2.0], "v": [30.0]})).tolist() == [-1800]
    assert cross_val_score(model, X, X.m / X.v, cv=2).min() > 1 - 1e-12
