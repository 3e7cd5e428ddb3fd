"""Each feature at its usual size and at ten times that: in Python and as a command, the first time and the second.

python benchmarks/wide.py [NAME ...]
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from common import HIGH_GAINS, KEY, arms, neurocoord, seconds

import neurocoord_jax as nc

BASE = nc.load_scenario("random-formations")
HIGH = nc.vary(BASE, {f"controller.{name}": value for name, value in HIGH_GAINS.items()})
MILD = nc.vary(BASE, {"agents.mass": {"uniform": [0.5, 1]}, "agents.quadratic": {"uniform": [-0.2, 0.2]}})


def saved(scenario, folder):
    nc.save_scenario(scenario, folder / "scenario.toml")
    return "scenario.toml"


def team(followers):
    return nc.vary(MILD, {"graph": {"kind": "grid", "followers": followers, "pin_every": 10}, "controller.k2": 2})


def swept(scenario, n, folder):
    return lambda: nc.sweep(scenario, scenario.controller, n, KEY), ["sweep", saved(scenario, folder), "-n", n]


def tuning(scale, folder):
    """20 steps with a batch of 256"""
    options = {"steps": 20, "batch": 256 * scale}
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    command = ["tune", saved(HIGH, folder), "--network", "none", *flags, "--out", "out", "--overwrite"]
    return lambda: nc.tune(HIGH, HIGH.controller, KEY, **options), command


def worst_case(scale, folder):
    """64 starts"""
    command = ["worst-case", saved(HIGH, folder), "--starts", 64 * scale, "--out", "worst.toml", "--overwrite"]
    return lambda: nc.find_worst_case(HIGH, HIGH.controller, KEY, starts=64 * scale), command


def sampled(scale, folder):
    """1,000 instances at 100 Hz, with noise, delay and loss"""
    hardware = {"rate": 100, "noise": 0.01, "delay": 0.02, "packet_loss": 0.1}
    return swept(nc.vary(MILD, {"hardware": hardware}), 1000 * scale, folder)


def matrix_gain(scale, folder):
    """1,000 instances of five arms"""
    return swept(arms(), 1000 * scale, folder)


def team_sweep(scale, folder):
    """256 instances of 20 followers, or 16 of ten times as many"""
    return swept(team(20 * scale), 256 if scale == 1 else 16, folder)


def team_run(scale, folder):
    """One run of 100 followers"""
    scenario = team(100 * scale)
    return lambda: nc.simulate(scenario.sample(KEY), scenario.controller), ["simulate", saved(scenario, folder)]


def grid(scale, folder):
    """9 cells of 1,000 instances"""
    values = np.linspace(0, 1, 9 * scale).round(3).tolist()
    axis = "agents.amplitude=" + ",".join(map(str, values))
    command = ["sweep", saved(MILD, folder), "--grid", axis, "--out", "out", "--overwrite"]
    return lambda: nc.sweep_grid(MILD, None, {"agents.amplitude": values}, 1000, KEY), command


def log(scale, folder):
    """Reading 100,000 rows, and training on them for an epoch"""
    rows, path, scenario = np.random.default_rng(0).uniform(size=(100_002 * scale, 11)), folder / "log.csv", fixed()
    rows[:, 0], rows[:, 1] = np.divmod(np.arange(len(rows)), 6)
    np.savetxt(path, rows, "%.7g", ",", header="t,agent,x1,x2,x3,v1,v2,v3,u1,u2,u3", comments="")
    command = ["train", saved(scenario, folder), "--log", path, "--epochs", 1, "--out", "w.npz", "--overwrite"]
    return lambda: nc.train(scenario, KEY, log=nc.read_log(path), epochs=1), command


def fixed():
    return nc.vary(MILD, {"graph": {"kind": "path", "followers": 5}, "formation": {"places": 0}})


def saving(scale, folder):
    """A stored sweep of 100,000 instances, as CSV"""
    stored = nc.sweep_to(folder / "stored", nc.vary(MILD, {"duration": 1}), MILD.controller, 100_000 * scale, KEY)
    command = ["summary", "stored", "--out", "runs.csv", "--overwrite"]
    return lambda: nc.save_results(stored.load(), folder / "runs.csv", overwrite=True), command


def plotting(scale, folder):
    """10,000 error curves"""
    result = nc.sweep(HIGH, HIGH.controller, 10_000 * scale, KEY, keep_error=True)
    nc.save_results(result, folder / "sweep.nc")
    command = ["plot", "sweep.nc", "--out", "plot.png", "--overwrite"]
    return lambda: nc.save_figure(nc.plot_comparison(result), folder / "plot.png", overwrite=True), command


def animation(scale, folder):
    """A run of 10 followers"""
    scenario = team(10 * scale)
    run = nc.simulate(scenario.sample(KEY), scenario.controller)
    nc.save_results(run, folder / "run.nc")
    command = ["plot", "run.nc", "--out", "run.gif", "--overwrite"]
    return lambda: nc.save_animation(run, folder / "run.gif", overwrite=True), command


FEATURES = [tuning, worst_case, sampled, matrix_gain, team_sweep, team_run, grid, log, saving, plotting, animation]

if __name__ == "__main__":
    known = {feature.__name__: feature for feature in FEATURES}
    for name in sys.argv[1:] or known:
        print(f"{name}: {known[name].__doc__}")
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                call, command = known[name](scale, Path(folder))
                jax.clear_caches()
                first, second = seconds(call), seconds(call)
                cold, warm = (neurocoord(folder, *command) for _ in range(2))
            print(
                f"  x {scale:2}: Python {first:.1f} s, then {second:.2f} s; command {cold[0]:.1f} s, "
                f"then {warm[0]:.1f} s, exit {cold[2]} and {warm[2]}",
                flush=True,
            )
