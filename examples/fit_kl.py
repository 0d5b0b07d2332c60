"""Fit Gaussians to real data by gradient descent on the KL divergence.

The data are 13 chemical measurements of 178 Italian wines (Forina et al., UCI Machine Learning
Repository, as shipped with scikit-learn). Their scales run from 0.1 to 1000, and stay that way.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine

import gaussjax as gj
import gaussjax.plot

wine = load_wine()
x, names = wine.data, wine.feature_names
data = gj.MomentGaussian.from_samples(x)

# 1. Minimise KL(data, q) from a standard normal. The start decides the structure of the result.
full_start = gj.MomentGaussian(np.zeros(13), gj.Cholesky(np.eye(13)))
diagonal_start = gj.MomentGaussian(np.zeros(13), gj.Diagonal(np.ones(13)))
full, full_losses = gj.fit(data.kl_divergence, full_start, steps=150)
diagonal, diagonal_losses = gj.fit(data.kl_divergence, diagonal_start, steps=150)

# 2. Train through `condition`, to predict two columns from the other eleven.
given, hidden = [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11], [6, 12]


def prediction_loss(joint):
    return -joint.condition(given, x[:, given]).log_prob(x[:, hidden]).mean()


predictor, losses = gj.fit(prediction_loss, diagonal.factorize(), steps=150)
predicted = predictor.condition(given, x[:, given])

# Each optimum has a closed form: the data's moments, their diagonal, and least squares.
design = np.column_stack([x[:, given], np.ones(len(x))])
residuals = x[:, hidden] - design @ np.linalg.lstsq(design, x[:, hidden])[0]
results = {
    "KL, full covariance": (full_losses[-1], 0.0),
    "KL, diagonal covariance": (diagonal_losses[-1], -np.log(np.linalg.det(np.corrcoef(x.T))) / 2),
    "prediction, -log p": (
        losses[-1],
        np.log(np.linalg.det(2 * np.pi * np.e * np.cov(residuals.T, ddof=0))) / 2,
    ),
}
print(f"{'':25}{'fitted':>10}{'closed form':>13}")
for name, (fitted, best) in results.items():
    print(f"{name:25}{fitted:10.4f}{best:13.4f}")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
left.semilogy(full_losses, label="full")
left.semilogy(diagonal_losses, label="diagonal")
left.set(title="Descent", xlabel="step", ylabel="KL(data, fit)", ylim=(1e-6, None))
left.legend()
middle.scatter(x[:, 0], x[:, 12], s=8, color="0.4")
gj.plot.ellipse(full.marginal([0, 12]), ax=middle, label="full")
gj.plot.ellipse(diagonal.marginal([0, 12]), ax=middle, label="diagonal")
middle.set(title="95% ellipses", xlabel=names[0], ylabel=names[12])
middle.legend()
right.scatter(predicted.mean[:, 0], x[:, 6], s=8, color="0.4")
gj.plot.band(predicted.marginal(0), predicted.mean[:, 0], ax=right)
right.set(title=f"Predicted {names[6]}, 95% band", xlabel="predicted", ylabel="measured")
figure.savefig("fit_kl.png", dpi=120)
print("Saved fit_kl.png")

assert all(abs(fitted - best) < 1e-3 for fitted, best in results.values())
