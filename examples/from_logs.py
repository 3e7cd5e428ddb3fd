"""Train a network on logged runs, and fly it along a path from a CSV file.

The files in logs/ are simulated: three vehicles in a steady wind, logged at irregular times.
"""

from pathlib import Path

import jax

import neurocoord_jax as nc

folder = Path(__file__).parent / "logs"
scenario = nc.load_scenario(folder / "vehicles.toml")
network = nc.train(scenario, jax.random.key(0), log=nc.read_log(folder / "flights.csv"))

policies = {"learnt from the log": scenario.controller.replace(network=network), "no network": scenario.controller}
comparison = nc.compare(scenario, policies, n=128, key=jax.random.key(1))
print(nc.to_table(comparison).groupby("policy")["error_integral"].median())
nc.save_figure(nc.plot_comparison(comparison), "results/logs")
