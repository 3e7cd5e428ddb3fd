"""Sensor noise winds up the adaptive gains without end. A dead zone and leakage stop that."""

import jax
import matplotlib.pyplot as plt

import neurocoord_jax as nc

agents = {"agents.mass": {"uniform": [0.5, 1]}, "agents.quadratic": 0.05}
scenario = nc.load_scenario("stabilization", {**agents, "duration": 100, "hardware": {"rate": 200, "noise": 0.02}})
laws = {"law (10)": nc.Adaptive(k2=2), "dead zone and leakage": nc.Adaptive(k2=2, dead_zone=0.1, leakage=0.02)}

figure, (gain, error) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
for (name, law), dashes in zip(laws.items(), ("-", "--"), strict=True):
    run = nc.simulate(scenario.sample(jax.random.key(0)), law)
    print(f"{name}: chattering {run.metrics.chattering:.0f}, control energy {run.metrics.control_energy:.0f}")
    gain.plot(run.t, run.controller_state["d2"].mean(axis=1), dashes, label=name)
    error.semilogy(run.t, run.error, dashes)
gain.set(xlabel="Time (s)", ylabel=r"Mean $\hat d_2$")
error.set(xlabel="Time (s)", ylabel="Error")
gain.legend()
nc.save_figure(gain, "results/wind-up")
