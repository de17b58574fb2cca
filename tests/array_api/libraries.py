"""SciPy and scikit-learn on gk's arrays. They read `SCIPY_ARRAY_API` as they are imported, so
`test_libraries.py` runs this in a process of its own.
"""

import gk
import gk.array_api as xp
import numpy as np
import scipy.fft
import scipy.special
import scipy.stats
import sklearn
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.preprocessing import MinMaxScaler

X = np.random.default_rng(0).standard_normal((60, 6)) * np.arange(1, 7)


def principal(solver, **options):
    def run(x):
        pca = PCA(3, svd_solver=solver, random_state=0, **options)
        scores = pca.fit_transform(x)
        again = pca.inverse_transform(pca.transform(x))
        return scores, again, pca.components_, pca.explained_variance_, pca.get_precision()

    return run


CALLS = {
    "logsumexp": lambda x: (scipy.special.logsumexp(x), scipy.special.logsumexp(x, 1, abs(x))),
    "zscore": lambda x: (scipy.stats.zscore(x), scipy.stats.zscore(x, axis=1, ddof=1)),
    "fft": lambda x: (scipy.fft.fft(x), scipy.fft.irfft(scipy.fft.rfft(x, axis=0), axis=0)),
    "PCA": principal("auto"),
    "PCA by SVD": principal("full"),
    "randomised PCA": principal("randomized", power_iteration_normalizer="QR"),
    "Ridge": lambda x: (Ridge(solver="svd").fit(x[:, 1:], x[:, 0]).predict(x[:, 1:]),),
    "MinMaxScaler": lambda x: (MinMaxScaler(clip=True).fit(x[:30]).transform(x),),
}

for name, call in CALLS.items():
    with sklearn.config_context(array_api_dispatch=True):
        results = call(xp.asarray(X))
    for got, want in zip(results, call(X), strict=True):
        assert isinstance(got, gk.Array), f"{name} gave a {type(got)}"
        np.testing.assert_allclose(np.asarray(got), want, 1e-9, 1e-9, err_msg=name, strict=True)
    print(name, "agrees")
