"""What tuning reaches in a given time, against CMA-ES and Optuna's TPE, and what its defaults give.

    python benchmarks/tuning.py race --problems arms pid --sizes 4 20 --seconds 5 15 --seeds 101 102
    python benchmarks/tuning.py table
    python benchmarks/tuning.py defaults
    python benchmarks/tuning.py network --seconds 60
    python benchmarks/tuning.py fronts --seconds 30

`race` adds its results to a file and skips those that are there, so it can run in parts. Its seconds are those of
the process's CPU time, without compilation: pin it to one core. The peers get the same quick, batched runs as `tune`,
and minimise the score by which all are judged on unseen instances. The seeds from 101 on played no part in choosing
any default.
"""

import argparse
import functools
import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import cma
import jax
import jax.numpy as jnp
import numpy as np
import optuna
import pandas as pd
from common import HIGH_GAINS, OUT, arms, network, neurocoord
from figures import keep

import neurocoord_jax as nc
from neurocoord_jax.control.networks import Architecture
from neurocoord_jax.learning.course import Budget
from neurocoord_jax.learning.criteria import Criteria
from neurocoord_jax.learning.data import stream
from neurocoord_jax.learning.evidence import is_bounded, sample_of
from neurocoord_jax.learning.optimisation import Optimisation
from neurocoord_jax.learning.parameters import Space
from neurocoord_jax.learning.trials import Stopwatch, Trials

UNSEEN = jax.random.key(10**7)
PENALTY = 2
"""A score is the geometric mean of the error integral, raised by 2% for each 1% of a limit's excess."""
GENERATIONS, TRIALS, TPE_REACH = 40, 200, 5
"""The peers fit their numbers of instances to the budget, so that they get about this many rounds."""


class PID(nc.Controller):
    """A user's law, with a leaky integral."""

    kp: jax.Array = nc.gain(2.0)
    kd: jax.Array = nc.gain(4.0)
    ki: jax.Array = nc.gain(0.5)
    leak: jax.Array = nc.gain(0.1)

    def initial_state(self):
        return jnp.zeros(2)

    def rate(self, seen, state, e):
        return seen.e1 - self.leak * state

    def command(self, seen, state):
        return nc.Command(linear=self.kd, slope=self.kp / self.kd, feedforward=-self.ki * state)


def vehicles(followers, **changes):
    wind = {"mass": nc.Uniform(0.5, 2), "drag": nc.Uniform(0.1, 0.5), "wind": nc.Uniform(-2, 2), "gust": 1.0}
    return nc.Scenario(
        graph=nc.make_graph("ring", followers, range(1, followers + 1, 5)),
        leader=nc.Waypoints([0, 4, 8, 12], [[0, 0], [3, 1], [5, 4], [3, 7]]),
        agents=nc.PlanarVehicle(**wind),
        position=nc.Uniform(-2, 2),
        duration=12,
        **changes,
    )


def formations(_):
    law = nc.Adaptive(network=network("random-formations", "compact"))
    return nc.load_scenario("random-formations"), law, "peak_input", 300


def arm_team(_):
    return arms(), nc.Adaptive(), "peak_input", 60


def sampled(followers):
    hardware = nc.Hardware(rate=20, saturation=8, noise=0.01, delay=0.05)
    return vehicles(followers, hardware=hardware), nc.Adaptive(boundary_layer=0.1), "control_energy", 80 * followers


def pid(followers):
    return vehicles(followers), PID(), "peak_input", 40


def silent_network(scenario):
    """A small one whose output is 0, so that tuning alone trains it."""
    architecture = Architecture("compact", (16,), scenario.followers, scenario.dimension)
    variables = architecture.initial_variables(jax.random.key(0))
    variables["params"]["output"] = jax.tree.map(jnp.zeros_like, variables["params"]["output"])
    return nc.Network(variables, architecture)


PROBLEMS = {"random-formations": formations, "arms": arm_team, "sampled": sampled, "pid": pid}
SIZES = (4, 20, 200)
"""The four gains; each of five followers' own; and 200 or more numbers, as `problem` says."""


@functools.cache
def problem(name, size):
    """The space, and the goal: the least error, with 99.9% of runs bounded and 99% within a limit on the input.

    At the largest size, the paper's laws are tuned with their networks, and the others on 50 followers.
    """
    with_weights = size == 200 and name in ("random-formations", "arms")
    scenario, law, effort, level = PROBLEMS[name](50 if size == 200 and not with_weights else 5)
    goal = nc.Goal("error_integral", {effort: nc.Limit(at_most=level)})
    if not with_weights:
        return Space(scenario, law, per_agent=size > 4), goal
    if law.network is None:
        law = law.replace(network=silent_network(scenario))
    return Space(scenario, law, ["gains", "network"]), goal


def scores(goal, runs, bounded, count, duration):
    """Of one controller after another on the same `count` instances."""
    criteria = Criteria.of(goal, {}, 0.0, True).scaled_to(runs.metrics)
    weights = np.full(count, 1 / count)
    found = criteria.estimate(sample_of(criteria.read_all(runs.metrics), bounded, runs.end_time / duration, weights, 0))
    # Where no run is bounded there is no error to compare, and only later escapes are the better.
    loss = np.where(bounded.reshape(-1, count).any(axis=1), found.loss, 100)
    return np.exp(loss + PENALTY * np.maximum(found.excess, 0).sum(axis=1))


class Peer:
    """The score of points, on as many instances as fit in a given time."""

    def __init__(self, space, goal, key):
        self.goal, self.stopwatch = goal, Stopwatch(time.process_time)
        self.trials = Trials(space, key, 2048, self.stopwatch)
        # Escapes are expensive, so the first estimate of a run's cost is from high gains.
        self([np.where(space.shared_directions()[0], 0, 3.0)], np.arange(128))
        self.stopwatch.set(0)

    def fitting(self, seconds):
        return int(max(8, seconds / self.trials.run_seconds))

    def __call__(self, points, numbers):
        which = np.repeat(np.arange(len(points)), len(numbers))
        runs = self.trials.run(np.array(points), which, np.tile(numbers, len(points)))
        return scores(self.goal, runs, is_bounded(runs), len(numbers), self.trials.scenario.duration)


def by_cma(space, goal, key, seconds, seed):
    """Fresh instances for each generation, and more of them as time goes on."""
    peer, used = Peer(space, goal, key), 0
    options = {"seed": seed + 1, "verbose": -9, "bounds": [space.low, space.high], "CMA_diagonal": space.size > 100}
    strategy = cma.CMAEvolutionStrategy(np.zeros(space.size), 1.0, options)
    while (spent := peer.stopwatch.seconds / seconds) < 1:
        count = peer.fitting(seconds / GENERATIONS * (0.2 + 2.5 * spent) / strategy.popsize)
        points = strategy.ask()
        strategy.tell(points, peer(points, used + np.arange(count)).tolist())
        used += count
    return strategy.result.xfavorite, {"spent": peer.stopwatch.seconds}


def by_tpe(space, goal, key, seconds, seed):
    """The same instances for every trial."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    peer = Peer(space, goal, key)
    numbers, names = np.arange(peer.fitting(seconds / TRIALS)), [str(k) for k in range(space.size)]
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True))
    study.enqueue_trial(dict.fromkeys(names, 0.0))
    while peer.stopwatch.seconds < seconds:
        trial = study.ask()
        point = [trial.suggest_float(name, -TPE_REACH, TPE_REACH) for name in names]
        study.tell(trial, float(np.log(peer([point], numbers)[0])))
    return np.array([study.best_params[name] for name in names]), {"spent": peer.stopwatch.seconds}


def by_tune(space, goal, key, seconds, seed, method="auto"):
    state = Optimisation(space, goal, key, Budget(seconds=seconds, method=method), clock=time.process_time).run()
    return state.best, {"spent": state.seconds, "converged": state.converged}


METHODS = {
    "tune": by_tune,
    "CMA-ES": by_cma,
    "TPE": by_tpe,
    "population": functools.partial(by_tune, method="population"),
    "gradient": functools.partial(by_tune, method="gradient"),
}
CELL = ["problem", "size", "seconds", "seed", "method"]


def recorded(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def race(options):
    done = {tuple(row[name] for name in CELL) for row in recorded(options.file)}
    for cell in itertools.product(options.problems, options.sizes, options.seconds, options.seeds, options.methods):
        if cell in done:
            continue
        name, size, seconds, seed, method = cell
        space, goal = problem(name, size)
        point, notes = METHODS[method](space, goal, stream(jax.random.key(seed), "tuning"), seconds, seed)
        n = options.n or (8000 if space.scenario.followers == 5 else 400)
        # As a variant, a controller's gains are not compiled in.
        (unseen,) = nc.sweep_variants([space.result(point)], n, UNSEEN)
        (score,) = scores(goal, unseen, unseen.bounded, len(unseen), space.scenario.duration)
        kept = {limit: verdict.share for limit, verdict in goal.verdicts(unseen, space.scenario).items()}
        row = dict(zip(CELL, cell, strict=True)) | {"score": float(score), "n": len(unseen), "kept": kept, **notes}
        options.file.parent.mkdir(parents=True, exist_ok=True)
        with options.file.open("a") as file:
            print(json.dumps(row), file=file)
        print(row, flush=True)


def table(options):
    """Each method's worst score over the seeds, and the worst ratio of `tune`'s to the better peer's."""
    found = pd.DataFrame(recorded(options.file)).pivot(index=CELL[:4], columns="method", values="score")
    best_peer = found[["CMA-ES", "TPE"]].min(axis=1, skipna=False)
    found["ratio"] = found["tune"] / best_peer
    at_a_minute = best_peer[best_peer.index.get_level_values("seconds") == 60].droplevel("seconds")
    found["to the peers' 60 s"] = found["tune"].to_numpy() / at_a_minute.reindex(found.index.droplevel("seconds")).array
    cells = found.groupby(CELL[:3])
    print(cells.max().assign(seeds=cells["tune"].count()).to_string(float_format="{:.4g}".format, na_rep="-"))


def described(result):
    bounded = result.bounded
    error, peak = result.metrics.error_integral[bounded], result.metrics.peak_input[bounded]
    medians = f"median error {np.median(error):.4g}, median peak {np.median(peak):.4g}"
    shares = f"{bounded.mean():.3%} bounded, {np.mean(result.status == nc.Status.unresolved):.3%} unresolved"
    return f"{shares}, {medians}, 99% of peaks under {np.quantile(peak, 0.99):.4g}"


def defaults(options):
    """`neurocoord tune random-formations` with an empty cache, against the hand-picked gains."""
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            job = ("tune", "random-formations", "--seed", seed, "--out", "tuned", "--json")
            before = sum(os.times()[2:4])
            seconds, gigabytes, _, printed = neurocoord(folder, *job)
            cpu = sum(os.times()[2:4]) - before
            scenario, report = nc.load_scenario(Path(folder) / "tuned" / "scenario.toml"), json.loads(printed)
        search = f"search {report['seconds']:.0f} s, converged {report['converged']}"
        print(f"Seed {seed}: {seconds:.0f} s, {cpu:.0f} s of CPU, {gigabytes:.2f} GB, {search}, {report['gains']}")
        laws = {"tuned": scenario.controller, "by hand": scenario.controller.replace(k1=0.1, **HIGH_GAINS)}
        for name, law in laws.items():
            print(f"  {name}: {described(nc.sweep(scenario, law, options.n or 20_000, UNSEEN))}", flush=True)


def with_network(options):
    """The growth-aware law and its network, for the least error at the 99th percentile of the paper's gains."""
    scenario, n = nc.load_scenario("random-formations"), options.n or 100_000
    law = nc.GrowthAware(network=network("random-formations", "compact"))
    paper = nc.sweep(scenario, law, n, UNSEEN)
    print(f"The paper's gains: {described(paper)}", flush=True)
    level = float(np.quantile(paper.metrics.peak_input[paper.bounded], 0.99))
    goal = nc.Goal("error_integral", {"peak_input": nc.Limit(at_most=level)}, bounded=0.9999)
    space = Space(scenario, law, ["gains", "network"])
    for seed, seconds in itertools.product(options.seeds, options.seconds):
        point, notes = by_tune(space, goal, stream(jax.random.key(seed), "tuning"), seconds, seed)
        print(f"Seed {seed}, {notes}: {described(nc.sweep(*space.result(point), n, UNSEEN))}", flush=True)


def fronts(options):
    """The front of error against peak input, for every law of the neuro-adaptive paper and the baselines."""
    scenario = nc.load_scenario("random-formations")
    laws = nc.paper_policies(scenario.controller, network("random-formations", "compact"))
    laws |= {"pd": nc.PD(), "sliding-mode": nc.SlidingMode(), "funnel": nc.Funnel()}
    budget = {"effort": "peak_input", "levels": [100, 200, 400, 800], "seconds": options.seconds[0]}
    points = nc.fronts(scenario, laws, options.n or 4000, jax.random.key(options.seeds[0]), **budget)
    for name, point in ((name, point) for name, front in points.items() for point in front):
        print(name, {key: point[key] for key in ("level", "bounded_share", "converged", "goal_met", "median")})
    nc.save_figure(nc.plot_fronts(points, "peak_input"), OUT / "fronts", overwrite=True)
    keep(OUT / "fronts.png", "fronts")


if __name__ == "__main__":
    parts = {"race": race, "table": table, "defaults": defaults, "network": with_network, "fronts": fronts}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--sizes", nargs="+", type=int, choices=SIZES, default=list(SIZES))
    parser.add_argument("--seconds", nargs="+", type=float, default=[5, 15, 60])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(101, 106))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:3])
    parser.add_argument("-n", type=int, help="unseen instances")
    parser.add_argument("--file", type=Path, default=OUT / "tuning.jsonl")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
