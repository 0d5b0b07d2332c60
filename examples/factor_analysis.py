"""Factor analysis with a different missing pattern in every row, and error bars on the gaps.

The data are 13 chemical measurements of 178 Italian wines (Forina et al., UCI Machine Learning
Repository, as shipped with scikit-learn), standardised, with a fifth of the entries removed.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine
from sklearn.impute import KNNImputer

import gaussjax as gj

rng = np.random.default_rng(0)
truth = load_wine().data
truth = (truth - truth.mean(0)) / truth.std(0)
seen = rng.uniform(size=truth.shape) > 0.2
x = np.where(seen, truth, np.nan)

start = gj.MomentGaussian(np.zeros(13), gj.LowRank(1.0, rng.normal(size=(13, 3)) / 10))
model, _ = gj.fit(lambda g: -g.log_prob(x, mask=seen).mean(), start, steps=100)

filled = model.impute(x, seen)
guess, stddev, actual = (np.asarray(each)[~seen] for each in (filled.mean, filled.stddev, truth))

ours, neighbours, blind = (
    np.sqrt(np.mean((each - actual) ** 2))
    for each in (guess, KNNImputer().fit_transform(x)[~seen], 0)
)
coverage = np.mean(np.abs(guess - actual) < 1.96 * stddev)
print(f"error in {len(actual)} missing entries: {ours:.3f}")
print(f"the same for nearest neighbours: {neighbours:.3f}, and for column means: {blind:.3f}")
print(f"the 95% intervals hold {coverage:.1%} of the true values")

figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
shown = np.argsort(guess)[::8]
ax.errorbar(range(len(shown)), guess[shown], 1.96 * stddev[shown], fmt=".", label="imputed, 95%")
ax.plot(actual[shown], "x", color="C3", label="true")
ax.set(xlabel="every eighth missing entry, sorted by its imputation", ylabel="standard deviations")
ax.legend(loc="upper left")
figure.savefig("factor_analysis.png", dpi=120)
print("Saved factor_analysis.png")

assert ours < 1.1 * neighbours < blind and abs(coverage - 0.95) < 0.04
