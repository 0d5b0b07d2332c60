"""Fit a low-rank Gaussian to images, and complete their hidden halves by conditioning.

The data are 1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI Machine Learning
Repository, as shipped with scikit-learn).
"""

import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.decomposition import FactorAnalysis

import gaussjax as gj

RANK = 12
rng = np.random.default_rng(0)
# Pixels are counts, and some never vary. Spreading each count over its bin gives them a density.
images = load_digits().data + rng.uniform(size=(1797, 64))
train, test = images[:1500], images[1500:]

start = gj.MomentGaussian(train.mean(0), gj.LowRank(train.var(0), rng.normal(size=(64, RANK)) / 10))
optimizer = optax.adam(optax.cosine_decay_schedule(0.2, 400))
model, losses = gj.fit(lambda g: -g.log_prob(train).mean(), start, optimizer, steps=400)

# One call for all the test images, which share one low-rank covariance.
bottom = model.condition(slice(0, 32), test[:, :32])
completed = np.asarray(bottom.mean)

reference = FactorAnalysis(RANK, svd_method="lapack").fit(train)
mean, covariance = reference.mean_, reference.get_covariance()
gain = np.linalg.solve(covariance[:32, :32], covariance[:32, 32:])
guesses = completed, mean[32:] + (test[:, :32] - mean[:32]) @ gain, mean[32:]
ours, theirs, blind = (np.sqrt(np.mean((guess - test[:, 32:]) ** 2)) for guess in guesses)
print(f"{'':24}{'gaussjax':>10}{'scikit-learn':>14}")
print(f"{'log p of an image':24}{-losses[-1]:10.3f}{reference.score(train):14.3f}")
print(f"{'error in hidden pixels':24}{ours:10.3f}{theirs:14.3f}   (mean image: {blind:.3f})")

rows = {
    "seen": np.hstack([test[:, :32], np.full_like(completed, np.nan)]),
    "completed": np.hstack([test[:, :32], completed]),
    "true": test,
}
figure, axes = plt.subplots(3, figsize=(10, 3.2), layout="constrained")
for ax, (name, row) in zip(axes, rows.items(), strict=True):
    strip = np.hstack(np.pad(row[:12].reshape(12, 8, 8), [(0, 0), (0, 0), (1, 1)]))
    ax.imshow(strip, cmap="gray_r", vmin=0, vmax=17)
    ax.set(ylabel=name, xticks=[], yticks=[], facecolor="lightsteelblue")
figure.savefig("complete_digits.png", dpi=120)
print("Saved complete_digits.png")

assert -losses[-1] > reference.score(train) - 0.05 and ours < 1.02 * theirs < blind
