"""Train a network, and compare the paper's policies on the same unseen instances."""

import jax

import neurocoord_jax as nc

scenario = nc.load_scenario("random-formations")
network = nc.train(scenario, jax.random.key(0), epochs=3)
comparison = nc.compare(scenario, nc.paper_policies(scenario.controller, network), n=256, key=jax.random.key(1))

for name, summary in comparison.summary()["policies"].items():
    low, high = summary["bounded_interval"]
    print(f"{name}: {summary['bounded_share']:.1%} bounded ({low:.1%} to {high:.1%})")
nc.save_figure(nc.plot_comparison(comparison), "results/policies")
