"""Variational logistic regression by natural gradient, beside Adam.

The data are 30 measurements of 569 breast tumours (Wolberg, Street and Mangasarian, UCI Machine
Learning Repository, as shipped with scikit-learn).
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import gaussjax as gj

features, labels = load_breast_cancer(return_X_y=True)
design = np.column_stack([(features - features.mean(0)) / features.std(0), np.ones(len(labels))])
signed = design * (2 * labels - 1)[:, None]
prior = gj.MomentGaussian(np.zeros(31), gj.Cholesky(np.eye(31)))
nodes, weights = np.polynomial.hermite_e.hermegauss(20)


def negative_elbo(q):
    # Each tumour's margin is a one-dimensional Gaussian, so quadrature gives its expected loss.
    margins = q.affine(signed[:, None, :])
    losses = jax.nn.softplus(-(margins.mean + margins.stddev * nodes))
    return (losses * weights / weights.sum()).sum() + q.kl_divergence(prior)


def step(q, _):
    return gj.natural_gradient_step(negative_elbo, q, step_size=0.5)


posterior, natural = jax.lax.scan(step, prior, length=60)
_, adam = gj.fit(
    negative_elbo, prior, optax.adam(optax.cosine_decay_schedule(0.1, 2000)), steps=2000
)

best = min(natural.min(), adam.min())
print(f"{'':18}{'-ELBO':>8}{'steps to within 0.01':>22}")
for name, losses in {"natural gradient": natural, "Adam": adam}.items():
    print(f"{name:18}{losses[-1]:8.3f}{np.argmax(losses < best + 0.01):22}")
    plt.loglog(np.arange(1, len(losses) + 1), losses - best, label=name)
print(f"Training accuracy {np.mean(signed @ posterior.mean > 0):.1%}")
plt.gca().set(xlabel="step", ylabel="negative ELBO above its minimum", ylim=(1e-3, None))
plt.legend()
plt.savefig("natural_gradient.png", dpi=120)

assert abs(natural[-1] - adam[-1]) < 0.01 and natural[30] < adam[100]
