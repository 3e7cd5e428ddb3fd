"""The paper's equations once more, in NumPy and absolute coordinates, for SciPy to solve."""

import json
from pathlib import Path

import jax
import numpy as np
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

import neurocoord_jax as nc

REFERENCE = Path(__file__).parent / "reference"
KEY = jax.random.key(0)


def case(name, **overrides):
    """A reference scenario. In an override's name, `__` stands for a dot."""
    return nc.load_scenario(REFERENCE / f"{name}.toml", {k.replace("__", "."): v for k, v in overrides.items()})


def run(scenario, controller=None, index=0):
    return nc.simulate(scenario.sample(KEY, index), controller or scenario.controller)


def assert_meets_reference(name, result):
    """`result` has the fields of `neurocoord simulate --json`."""
    truth = json.loads((REFERENCE / f"{name}.json").read_text())
    assert result["status"] == truth["status"]
    np.testing.assert_allclose(result["end_time"], truth["end_time"], rtol=0.02)
    if truth["status"] != "ok":
        return
    assert result["t"] == truth["t"]
    assert_errors_agree(result["error"], truth["error"])
    np.testing.assert_allclose(result["final"]["position"], truth["final"]["position"], atol=0.01, rtol=0)
    for gain in ("d1", "d2"):
        wanted = truth["final"][gain]
        np.testing.assert_allclose(result["final"][gain], wanted, atol=0.03 * max(wanted), rtol=0)
    for metric, wanted in truth["metrics"].items():
        np.testing.assert_allclose(result["metrics"][metric], wanted, rtol=0.03)


def assert_errors_agree(error, truth):
    np.testing.assert_allclose(error, truth, rtol=0.01, atol=0.01 * 0.05)


def as_numpy(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def aerial(agents):
    """The accelerations of three-dimensional Appendix B agents."""

    def acceleration(t, x, v, u):
        y = np.concatenate([v**2, v[:, [0, 0, 1]] * v[:, [1, 2, 2]]], axis=1)
        wind = agents.amplitude * np.sin(agents.frequency * t + agents.phase)
        return (np.eye(3)[2] + wind + np.einsum("ijk,ik->ij", agents.quadratic, y) + u) / agents.mass[:, None]

    return acceleration


def solve(instance, law, network=None, acceleration=None, layer=1e-6, matrix=None, method="LSODA"):
    """The law (10) on an instance with one formation. `network(x0, v0, x, v, e1, e1_rate)` gives u_nn."""
    times, instance = instance.times, as_numpy(instance)
    acceleration = acceleration or aerial(instance.agents)
    leader, places = instance.leader, instance.formations[0].places
    path = CubicSpline(leader.times, leader.points, bc_type=((1, leader.start_velocity), (1, leader.end_velocity)))
    size, dimension = places.shape
    if matrix is None:
        links = instance.graph.adjacency
        fixed = np.diag(links.sum(1) + instance.graph.pinning) - links

        def matrix(t):
            return fixed

    def signals(t, state):
        x, v = state[: 2 * size * dimension].reshape(2, size, dimension)
        d1, d2 = state[2 * size * dimension :].reshape(2, size)
        e1, e1_rate = matrix(t) @ (x - path(t) - places), matrix(t) @ (v - path(t, 1))
        e2 = e1_rate + law.k1 * e1
        length = np.linalg.norm(e2, axis=1)
        u = -(law.k2 + d1 + d2 / np.maximum(length, layer))[:, None] * e2
        u += network(path(t), path(t, 1), x, v, e1, e1_rate) if network else 0
        error = np.linalg.norm(e1) + np.linalg.norm(e1_rate)
        return {
            "position": x,
            "velocity": v,
            "input": u,
            "length": length,
            "error": error,
            "d1": d1,
            "d2": d2,
        }

    def rate(t, state):
        s = signals(t, state)
        change = acceleration(t, s["position"], s["velocity"], s["input"])
        adaptation = [getattr(law, "mu1", 0) * s["length"] ** 2, getattr(law, "mu2", 0) * s["length"]]
        return np.concatenate([s["velocity"].ravel(), change.ravel(), *adaptation])

    start = np.concatenate([instance.position.ravel(), instance.velocity.ravel(), np.zeros(2 * size)])
    solution = solve_ivp(rate, (0, times[-1]), start, method, times, rtol=1e-7, atol=1e-9)
    assert solution.success
    rows = [signals(t, state) for t, state in zip(times, solution.y.T, strict=True)]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
