"""From your own plant to a tuned controller and a comparison figure."""

import jax
import jax.numpy as jnp

import neurocoord_jax as nc


def f(position, velocity, t, mass, slope):
    return (slope * jnp.sin(position) - 0.3 * velocity) / mass  # A rover on rolling ground.


def g(position, velocity, t, mass, slope):
    return 1 / mass


scenario = nc.Scenario(
    graph=nc.make_graph("ring", 4, pinned=[1]),
    leader=nc.Waypoints(times=[0, 10, 20], points=[[0, 0], [6, 2], [8, 9]]),
    formations=[nc.Formation([[1, 1], [1, -1], [-1, -1], [-1, 1]])],
    agents=nc.FunctionPlant(f, g, mass=nc.Uniform(1, 3), slope=nc.Uniform(0, 2)),
    position=nc.Uniform(-5, 5),
    dimension=2,
    duration=20,
    save_every=0.25,
)
objective = nc.Objective({"error_integral": 1, "control_energy": 1})
tuning = nc.tune(scenario, nc.Adaptive(), jax.random.key(0), objective=objective, steps=40, batch=64, n=256)
policies = {"paper's gains": nc.Adaptive(), "tuned": tuning.controller, "PD": nc.PD()}
comparison = nc.compare(scenario, policies, n=256, key=jax.random.key(1))

print(nc.to_table(comparison).groupby("policy")[["error_integral", "control_energy"]].median())
nc.save_figure(nc.plot_comparison(comparison), "results/rovers")
