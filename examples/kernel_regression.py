"""The kernel estimator alone: an estimate of a function, with a bound that holds everywhere at once."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import neurocoord_jax as nc

rng = np.random.default_rng(0)
x = rng.uniform(0, 6, (5000, 1))
y = np.sin(x) + rng.normal(0, 0.3, x.shape)


def beta(estimate):
    return estimate.beta(lipschitz=1, sigma=0.3, delta=0.05)


estimate = nc.choose_bandwidth(x, y, nc.Grid([0], [6], spacing=0.05), bound=beta)
points = np.linspace(0, 6, 400)[:, None]
values, bound = jax.vmap(estimate)(points)[:, 0], jax.vmap(estimate.bound, (0, None))(points, beta(estimate))
print(f"bandwidth {estimate.bandwidth:.2f}, largest error {abs(values - np.sin(points[:, 0])).max():.2f}")

_, ax = plt.subplots(layout="constrained")
ax.fill_between(points[:, 0], values - bound, values + bound, color="0.85", label="95% uniform bound")
ax.plot(points, values, "k", label="Estimate")
ax.plot(points, np.sin(points), "--", label="Truth")
ax.set(xlabel="x", ylabel="f(x)")
ax.legend()
nc.save_figure(ax, "results/kernel")
