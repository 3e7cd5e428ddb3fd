"""The fastest peer found: SciPy's LSODA with a Numba right-hand side, and a Jacobian that leaves out the network.

It has the same well-scaled coordinates as we do, folded batch norm, and one process for each core.
"""

import multiprocessing
import os
import time
import warnings

import numba
import numpy as np
from scipy.integrate import odeint
from scipy.interpolate import CubicSpline


class Escape(Exception):
    pass


@numba.njit(cache=True, fastmath=True)
def _leader(t, knots, cubics):
    piece = min(np.searchsorted(knots, t, "right"), len(knots) - 1) - 1
    s, motion = t - knots[piece], np.empty((3, 3))
    for k in range(3):
        d, c, b, a = cubics[0, piece, k], cubics[1, piece, k], cubics[2, piece, k], cubics[3, piece, k]
        motion[0, k], motion[1, k], motion[2, k] = (
            a + s * (b + s * (c + s * d)),
            b + s * (2 * c + 3 * s * d),
            2 * c + 6 * s * d,
        )
    return motion


@numba.njit(cache=True, fastmath=True)
def _physics(y, t, agents, matrix, motion, gains, learned):
    """Each row of `agents` is the mass, amplitudes, frequencies, phases, F and the place."""
    size, rate, e = len(matrix), np.empty_like(y), np.empty(3)
    k1, k2, mu1, mu2, layer = gains
    for i in range(size):
        p, at = agents[i], 3 * (size + i)
        for k in range(3):
            e[k] = 0.0
            for j in range(size):
                e[k] += matrix[i, j] * (y[3 * (size + j) + k] + k1 * y[3 * j + k])
        length = np.sqrt(e[0] ** 2 + e[1] ** 2 + e[2] ** 2)
        gain = k2 + y[6 * size + i] + y[7 * size + i] / max(length, layer)
        a, b, c = y[at] + motion[1, 0], y[at + 1] + motion[1, 1], y[at + 2] + motion[1, 2]
        for k in range(3):
            f = p[10 + 6 * k : 16 + 6 * k]
            drag = f[0] * a * a + f[1] * b * b + f[2] * c * c + f[3] * a * b + f[4] * a * c + f[5] * b * c
            force = (k == 2) + p[1 + k] * np.sin(p[4 + k] * t + p[7 + k]) + drag + learned[i, k] - gain * e[k]
            rate[3 * i + k], rate[at + k] = y[at + k], force / p[0] - motion[2, k]
        rate[6 * size + i], rate[7 * size + i] = mu1 * length**2, mu2 * length
    return rate


@numba.njit(cache=True, fastmath=True)
def _network(y, agents, matrix, motion, first, middle, last, biases):
    size = len(matrix)
    delta, rate = y[: 3 * size].reshape(size, 3), y[3 * size : 6 * size].reshape(size, 3)
    x, output = np.zeros(first.shape[2], np.float32), np.empty((size, 3))
    for i in range(size):
        own = i if len(first) > 1 else 0
        x[:] = 0
        for k in range(3):
            if len(first) == 1:
                x[k] = rate[i, k] + motion[1, k]
            elif matrix[i].sum() > 0:
                x[k], x[3 + k] = motion[0, k], motion[1, k]
            for j in range(size):
                if len(first) == 1:
                    x[3 + k] += matrix[i, j] * delta[j, k]
                    x[6 + k] += matrix[i, j] * rate[j, k]
                elif matrix[i, j] != 0:
                    x[6 * j + 6 + k] = motion[0, k] + agents[j, 28 + k] + delta[j, k]
                    x[6 * j + 9 + k] = motion[1, k] + rate[j, k]
        z = np.maximum(first[own] @ x + biases[0, own], np.float32(0))
        for layer in range(len(middle)):
            z = np.maximum(middle[layer, own] @ z + biases[layer + 1, own], np.float32(0))
        output[i] = last[own] @ z + biases[-1, own, :3]
    return output


@numba.njit(cache=True)
def _rate(y, t, agents, matrix, knots, cubics, gains):
    if np.abs(y[3 * len(matrix) : 6 * len(matrix)]).max() > 1e6:
        raise Escape
    return _physics(y, t, agents, matrix, _leader(t, knots, cubics), gains, np.zeros((len(matrix), 3)))


@numba.njit(cache=True)
def _rate_with_network(y, t, agents, matrix, knots, cubics, gains, first, middle, last, biases):
    if np.abs(y[3 * len(matrix) : 6 * len(matrix)]).max() > 1e6:
        raise Escape
    motion = _leader(t, knots, cubics)
    return _physics(
        y, t, agents, matrix, motion, gains, _network(y, agents, matrix, motion, first, middle, last, biases)
    )


@numba.njit(cache=True)
def _jacobian(y, t, agents, matrix, knots, cubics, gains, *unused):
    motion, nothing = _leader(t, knots, cubics), np.zeros((len(matrix), 3))
    base, columns, moved = _physics(y, t, agents, matrix, motion, gains, nothing), np.empty((len(y), len(y))), y.copy()
    for k in range(len(y)):
        h = 1e-9 * (1 + abs(y[k]))
        moved[k] = y[k] + h
        columns[k] = (_physics(moved, t, agents, matrix, motion, gains, nothing) - base) / h
        moved[k] = y[k]
    return columns


_shared = ()


def _start(layers, cores):
    global _shared
    os.sched_setaffinity(0, {cores.get()})
    if layers:
        weights, biases = zip(*layers, strict=True)
        padded = [np.pad(bias, ((0, 0), (0, biases[0].shape[1] - bias.shape[1]))) for bias in biases]
        _shared = tuple(map(np.ascontiguousarray, (weights[0], np.stack(weights[1:-1]), weights[-1], np.stack(padded))))


def _solve(job):
    (agents, matrix, knots, points, ends, position, velocity), gains, times, rtol, atol = job
    path, size = CubicSpline(knots, points, bc_type=((1, ends[0]), (1, ends[1]))), len(matrix)
    start = np.concatenate(
        [(position - points[0] - agents[:, 28:]).ravel(), (velocity - ends[0]).ravel(), np.zeros(2 * size)]
    )
    arguments = (agents, matrix, knots, np.ascontiguousarray(path.c), gains, *_shared)
    try:
        with warnings.catch_warnings(action="error"):
            y = odeint(
                _rate_with_network if _shared else _rate,
                start,
                times,
                arguments,
                _jacobian,
                True,
                rtol=rtol,
                atol=atol,
                mxstep=20_000,
            )
    except (Escape, Warning):
        return np.full(len(times), np.nan)
    return np.linalg.norm(matrix @ y[:, : 6 * size].reshape(-1, 2, size, 3), axis=(2, 3)).sum(1)


class Lsoda:
    """`instances` is a float64 batch; `layers` are the folded network's, or none."""

    def __init__(self, instances, gains, layers):
        agents, graph, leader = instances.agents, instances.graph, instances.leader
        parts = (
            agents.mass,
            agents.amplitude,
            agents.frequency,
            agents.phase,
            agents.quadratic,
            instances.formations[0].places,
        )
        table = np.concatenate([part.reshape(*agents.mass.shape, -1) for part in parts], axis=2)
        matrix = np.eye(agents.mass.shape[1]) * (graph.adjacency.sum(2) + graph.pinning)[..., None] - graph.adjacency
        ends = np.stack([leader.start_velocity, leader.end_velocity], axis=1)
        self.problems = list(
            zip(table, matrix, leader.times, leader.points, ends, instances.position, instances.velocity, strict=True)
        )
        self.gains, self.times = gains, instances.times
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        context, self.cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
        free = context.Queue()
        for core in self.cores:
            free.put(core)
        self.pool = context.Pool(len(self.cores), _start, (layers, free))
        for _ in range(3):
            self(4 * len(self.cores), rtol=1e-3, atol=1e-4, layer=1e-2)

    def __call__(self, count, rtol, atol, layer):
        """Which runs ended well, their error curves, and the seconds taken."""
        jobs = [(problem, np.array([*self.gains, layer]), self.times, rtol, atol) for problem in self.problems[:count]]
        started = time.perf_counter()
        error = np.array(self.pool.map(_solve, jobs, chunksize=max(1, count // (16 * len(self.cores)))))
        return np.isfinite(error).all(1), error, time.perf_counter() - started
