"""The bounded share over link delay and packet loss, for two controllers."""

import jax
import matplotlib.pyplot as plt

import neurocoord_jax as nc

agents = {"agents.mass": {"uniform": [0.5, 1]}, "agents.quadratic": {"uniform": [-0.2, 0.2]}}
scenario = nc.load_scenario("stabilization", {**agents, "duration": 20, "hardware": {"rate": 50, "saturation": 10}})
grid = {"hardware.delay": [0, 0.1, 0.2, 0.4, 0.8], "hardware.packet_loss": [0, 0.5, 0.8, 0.95]}
laws = {"Adaptive": nc.Adaptive(), "PD": nc.PD(kp=0.2, kd=1)}

figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for ax, (name, law) in zip(axes, laws.items(), strict=True):
    result = nc.sweep_grid(scenario, law, grid, n=64, key=jax.random.key(0))
    nc.plot_heat_map(result, "bounded_share", ax).set_title(name)
nc.save_figure(axes, "results/delay-and-loss")
