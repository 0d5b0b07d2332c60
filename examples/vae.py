"""A variational autoencoder in Equinox whose encoder emits a low-rank Gaussian.

The images are 8 x 8 handwritten digits (Alpaydin and Kaynak, UCI Machine Learning Repository, as
shipped with scikit-learn), thresholded to black and white.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import gaussjax as gj

LATENT, RANK, HIDDEN = 8, 2, 64
images = jnp.asarray(np.random.default_rng(0).permutation(load_digits().data) > 7, jnp.float32)
train, test = images[:1500], images[1500:]
prior = gj.MomentGaussian(jnp.zeros(LATENT), 1.0)


class VAE(eqx.Module):
    encoder: eqx.nn.MLP
    head: gj.Builder
    decoder: eqx.nn.MLP

    def __init__(self, key):
        # Only the shapes and structure of the template matter to the head.
        template = gj.MomentGaussian(0.0, gj.LowRank(1.0, jnp.zeros((LATENT, RANK))))
        _, self.head = gj.unconstrain(template)
        first, second = jax.random.split(key)
        self.encoder = eqx.nn.MLP(64, self.head.size, HIDDEN, depth=1, key=first)
        self.decoder = eqx.nn.MLP(LATENT, 64, HIDDEN, depth=1, key=second)

    def posterior(self, images):
        return self.head(jax.vmap(self.encoder)(images))

    def negative_elbo(self, images, key):
        posterior = self.posterior(images)
        logits = jax.vmap(self.decoder)(posterior.sample(key))
        mismatch = optax.sigmoid_binary_cross_entropy(logits, images).sum(-1)
        return (mismatch + posterior.kl_divergence(prior)).mean()


def loss(model, key):
    batch_key, noise_key = jax.random.split(key)
    return model.negative_elbo(jax.random.choice(batch_key, train, (64,)), noise_key)


keys = jax.random.split(jax.random.key(0), 4)
model, _ = gj.fit(loss, VAE(keys[0]), optax.adam(3e-3), steps=2000, key=keys[1])

bound = eqx.filter_jit(VAE.negative_elbo)(model, test, keys[2])
rates = (np.sum(train, 0) + 1) / (len(train) + 2)
independent = -np.log(np.where(test, rates, 1 - rates)).sum(-1).mean()
print("Held-out -log p(image), in nats")
print(f"  VAE (an upper bound)  {bound:.2f}")
print(f"  independent pixels    {independent:.2f}")

decode = eqx.filter_jit(lambda z: jax.nn.sigmoid(jax.vmap(model.decoder)(z)))
rows = {
    "held out": test[:12],
    "rebuilt": decode(model.posterior(test[:12]).mean),
    "drawn": decode(prior.sample(keys[3], 12)),
}
figure, axes = plt.subplots(3, figsize=(9, 2.6), layout="constrained")
for ax, (name, row) in zip(axes, rows.items(), strict=True):
    ax.imshow(np.hstack(np.reshape(row, (12, 8, 8))), cmap="gray_r", vmin=0, vmax=1)
    ax.set(ylabel=name, xticks=[], yticks=[])
figure.savefig("vae.png", dpi=120)

assert bound < independent - 3
