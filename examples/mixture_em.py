"""A Gaussian mixture by expectation-maximisation, as one batch of Gaussians.

The data are four measurements of 150 irises (Anderson and Fisher, as shipped with scikit-learn).
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

import gaussjax as gj
import gaussjax.plot

iris = load_iris()
x = iris.data


def em_step(responsibilities, _):
    # Weights of shape (3, n) give a batch of three Gaussians.
    components = gj.MomentGaussian.from_samples(x, responsibilities.T)
    joint = jnp.log(responsibilities.mean(0)) + components.log_prob(x[:, None, :])
    return jax.nn.softmax(joint), (components, jax.nn.logsumexp(joint, -1).mean())


# Start from thirds by petal length.
thirds = np.digitize(x[:, 2], np.quantile(x[:, 2], [1 / 3, 2 / 3]))
responsibilities, (history, scores) = jax.lax.scan(em_step, jax.nn.one_hot(thirds, 3), length=60)

reference = GaussianMixture(3, tol=1e-8, reg_covar=0, random_state=0).fit(x).score(x)
print("Mean log likelihood")
print(f"  gaussjax      {scores[-1]:.5f}")
print(f"  scikit-learn  {reference:.5f}")

colors = [f"C{cluster}" for cluster in np.argmax(responsibilities, -1).tolist()]
plt.scatter(x[:, 2], x[:, 3], s=10, c=colors)
gj.plot.ellipse(history[-1].marginal([2, 3]), mass=[0.5, 0.95])
plt.gca().set(xlabel=iris.feature_names[2], ylabel=iris.feature_names[3])
plt.savefig("mixture_em.png", dpi=120)

assert abs(scores[-1] - reference) < 1e-4
