"""What the LSODA and CVODE peers share: a Numba right-hand side for five aerial agents, and one process a core.

It has the same well-scaled coordinates as we do, and folded batch norm. It allocates nothing. The leader, the
disturbance and the network are evaluated once a step, at the predictor, so no Jacobian pays for the network.
All compiled code is in this file, since Numba's cache does not notice a change in another.
"""

import functools
import multiprocessing
import os
import time

import numba
import numpy as np
from numba import carray, types
from numba.extending import intrinsic
from scipy.interpolate import CubicSpline

N = 5
_ATTEMPTS = [(1, 1000), (0.2, 3000), (0.02, 20_000)]
"""A factor on the tolerances, and the most steps between two saved times. A run that stalls, chattering across the
boundary layer, ends sooner if it starts again more tightly."""
_RATE, _D1, _D2 = 3 * N, 6 * N, 7 * N
"""Where the parts of the state begin, after δ."""
_KNOTS = 8
_GAINS = ("k1", "k2", "mu1", "mu2")
_FIELDS = [
    *((name, "f8") for name in (*_GAINS, "boundary_layer", "escape", "t")),
    *((name, "i8") for name in ("states", "growth_aware", "pieces", "escaped")),
    *((name, "i8") for name in ("weights", "activations", "copies", "depth", "width")),
    *((name, "f8", (N, 3)) for name in ("amplitude", "frequency", "phase", "places", "force")),
    ("inverse_mass", "f8", (N,)),
    ("quadratic", "f8", (N, 3, 6)),
    ("matrix", "f8", (N, N)),
    ("knots", "f8", (_KNOTS,)),
    ("cubics", "f8", (_KNOTS, 4, 3)),
    ("motion", "f8", (3, 3)),
    ("start", "f8", (8 * N,)),
    ("moved", "f8", (8 * N,)),
]
PROBLEM = np.dtype(_FIELDS, align=True)
"""One run's numbers and scratch space. Compiled code gets its address."""

_compiled = numba.njit(cache=True, fastmath=True, error_model="numpy")


class Escape(Exception):
    pass


@intrinsic
def _pointer(typing, address):
    return types.voidptr(address), lambda context, builder, call, args: builder.inttoptr(
        args[0], context.get_value_type(types.voidptr)
    )


@_compiled
def _problem(address):
    return carray(_pointer(address), 1, PROBLEM)[0]


@_compiled
def _leader(t, p):
    piece = 0
    while piece + 1 < p.pieces and t >= p.knots[piece + 1]:
        piece += 1
    s, cubic = t - p.knots[piece], p.cubics[piece]
    for k in range(3):
        d, c, b, a = cubic[0, k], cubic[1, k], cubic[2, k], cubic[3, k]
        p.motion[0, k] = a + s * (b + s * (c + s * d))
        p.motion[1, k] = b + s * (2 * c + 3 * s * d)
        p.motion[2, k] = 2 * c + 6 * s * d


@_compiled
def _local_error(y, at, p, i):
    """Row `i` of the graph's matrix, times the part of the state that begins `at`."""
    a = b = c = 0.0
    for j in range(N):
        a += p.matrix[i, j] * y[at + 3 * j]
        b += p.matrix[i, j] * y[at + 3 * j + 1]
        c += p.matrix[i, j] * y[at + 3 * j + 2]
    return a, b, c


@_compiled
def _compact_features(y, p, i, x):
    e1, e1_rate = _local_error(y, 0, p, i), _local_error(y, _RATE, p, i)
    for k in range(3):
        x[k], x[3 + k], x[6 + k] = p.motion[1, k] + y[_RATE + 3 * i + k], e1[k], e1_rate[k]


@_compiled
def _paper_features(y, p, i, x):
    pinned = p.matrix[i].sum() > 0
    for k in range(3):
        x[k], x[3 + k] = pinned * p.motion[0, k], pinned * p.motion[1, k]
        for j in range(N):
            heard = p.matrix[i, j] != 0
            x[6 * j + 6 + k] = heard * (p.motion[0, k] + p.places[j, k] + y[3 * j + k])
            x[6 * j + 9 + k] = heard * (p.motion[1, k] + y[_RATE + 3 * j + k])


@_compiled
def _floats(address, shape):
    return carray(_pointer(address), shape, np.float32)


@_compiled
def _sparse_product(x, weights, z):
    """Memory sets the pace of a large network, so the weights of inputs that are zero stay unread."""
    z[:] = 0
    for row in range(len(x)):
        value = x[row]
        if value != 0:
            for k in range(len(z)):
                z[k] += value * weights[row, k]


@_compiled
def _add_network(y, p):
    shared, at = p.copies == 1, p.weights
    x = _floats(p.activations, (N, 9 if shared else 6 * (N + 1)))
    for i in range(N):
        if shared:
            _compact_features(y, p, i, x[i])
        else:
            _paper_features(y, p, i, x[i])
    for layer in range(1, p.depth + 1):
        outputs, floor = (p.width, np.float32(0)) if layer < p.depth else (3, np.float32(-1e38))
        weights = _floats(at, (p.copies, x.shape[1], outputs))
        bias = _floats(at + weights.nbytes, (p.copies, outputs))
        z = _floats(p.activations + layer % 2 * x.itemsize * N * p.width, (N, outputs))
        if shared:
            np.dot(x, weights[0], z)
        for i in range(N):
            if not shared:
                _sparse_product(x[i], weights[i], z[i])
            row, own = z[i], bias[0 if shared else i]
            for k in range(outputs):
                row[k] = max(row[k] + own[k], floor)
        x, at = z, at + weights.nbytes + bias.nbytes
    for i in range(N):
        for k in range(3):
            p.force[i, k] += x[i, k]


@_compiled
def _begin_step(t, y, p):
    p.t = t
    _leader(t, p)
    for i in range(N):
        for k in range(3):
            p.force[i, k] = (k == 2) + p.amplitude[i, k] * np.sin(p.frequency[i, k] * t + p.phase[i, k])
            p.escaped |= abs(y[_RATE + 3 * i + k]) > p.escape
    if p.depth:
        _add_network(y, p)


@_compiled
def _rate(t, y, out, p):
    if t != p.t:
        _begin_step(t, y, p)
    for i in range(N):
        at = _RATE + 3 * i
        e1, e1_rate = _local_error(y, 0, p, i), _local_error(y, _RATE, p, i)
        e2 = e1_rate[0] + p.k1 * e1[0], e1_rate[1] + p.k1 * e1[1], e1_rate[2] + p.k1 * e1[2]
        a, b, c = y[at] + p.motion[1, 0], y[at + 1] + p.motion[1, 1], y[at + 2] + p.motion[1, 2]
        gain = p.k2
        if p.states > _D1:
            length = np.sqrt(e2[0] ** 2 + e2[1] ** 2 + e2[2] ** 2)
            weight = 1 + p.growth_aware * (a * a + b * b + c * c)
            gain += y[_D1 + i] + y[_D2 + i] * weight / max(length, p.boundary_layer)
            out[_D1 + i], out[_D2 + i] = p.mu1 * length**2, p.mu2 * weight * length
        for k in range(3):
            f = p.quadratic[i, k]
            drag = f[0] * a * a + f[1] * b * b + f[2] * c * c + f[3] * a * b + f[4] * a * c + f[5] * b * c
            out[3 * i + k] = y[at + k]
            out[at + k] = (p.force[i, k] + drag - gain * e2[k]) * p.inverse_mass[i] - p.motion[2, k]


@_compiled
def _jacobian(t, y, rate, columns, p):
    """By forward differences from `rate`."""
    moved = p.moved
    for k in range(p.states):
        moved[k] = y[k]
    for k in range(p.states):
        h, column = 1e-9 * (1 + abs(y[k])), columns[k]
        moved[k] = y[k] + h
        _rate(t, moved, column, p)
        moved[k] = y[k]
        for j in range(p.states):
            column[j] = (column[j] - rate[j]) / h


@_compiled
def scipy_rate(y, t, address, rate, columns):
    p = _problem(address)
    _rate(t, y, rate, p)
    if p.escaped:
        raise Escape
    return rate


@_compiled
def scipy_jacobian(y, t, address, rate, columns):
    _jacobian(t, y, scipy_rate(y, t, address, rate, columns), columns, _problem(address))
    return columns


_DOUBLES = types.CPointer(types.float64)
_callback = functools.partial(numba.cfunc, cache=True, error_model="numpy")


@_callback(types.void(types.float64, _DOUBLES, _DOUBLES, types.intp))
def numbalsoda_rate(t, y, rate, address):
    """It cannot stop the solver, so a run that has escaped stands still."""
    p = _problem(address)
    out = carray(rate, p.states)
    if p.escaped:
        out[:] = 0
    else:
        _rate(t, carray(y, p.states), out, p)


@_compiled
def _contents(handle, field, shape):
    """The data of a SUNDIALS serial vector or dense matrix, whose address is word `field` of its content."""
    content = carray(_pointer(handle), 1, np.intp)[0]
    return carray(_pointer(carray(_pointer(content), field + 1, np.intp)[field]), shape, np.float64)


@_callback(types.intc(types.float64, *[types.intp] * 3))
def cvode_rate(t, y, rate, address):
    p = _problem(address)
    _rate(t, _contents(y, 1, p.states), _contents(rate, 1, p.states), p)
    return -p.escaped


@_callback(types.intc(types.float64, *[types.intp] * 7))
def cvode_jacobian(t, y, rate, matrix, address, spare1, spare2, spare3):
    p = _problem(address)
    columns = _contents(matrix, 1, (p.states, p.states))
    _jacobian(t, _contents(y, 1, p.states), _contents(rate, 1, p.states), columns, p)
    return 0


def _problems(instances, controller):
    """A `PROBLEM` for each of a float64 batch of instances."""
    agents, graph, leader, gains = instances.agents, instances.graph, instances.leader, controller.gains
    table, places = np.zeros(len(agents.mass), PROBLEM), instances.formations[0].places
    for name in gains.keys() & _GAINS:
        table[name] = gains[name]
    for name in ("amplitude", "frequency", "phase", "quadratic"):
        table[name] = getattr(agents, name)
    table["states"] = 8 * N if "mu1" in gains else _D1
    table["growth_aware"] = hasattr(controller, "growth")
    table["inverse_mass"], table["places"], table["t"] = 1 / agents.mass, places, -1
    table["matrix"] = np.eye(N) * (graph.adjacency.sum(2) + graph.pinning)[..., None] - graph.adjacency
    table["pieces"] = pieces = leader.times.shape[1] - 1
    table["knots"][:, : pieces + 1] = leader.times
    for k, cubics in enumerate(table["cubics"]):
        ends = (1, leader.start_velocity[k]), (1, leader.end_velocity[k])
        cubics[:pieces] = CubicSpline(leader.times[k], leader.points[k], bc_type=ends).c.swapaxes(0, 1)
    delta = instances.position - leader.points[:, :1] - places
    delta_rate = instances.velocity - leader.start_velocity[:, None]
    table["start"][:, :_D1] = np.hstack([delta, delta_rate]).reshape(len(table), -1)
    return table


_weights = _activations = np.empty(0, np.float32)
"""A worker's own."""


def _aligned(values):
    """A float32 copy that begins on a cache line."""
    room = np.empty(len(values) + 16, np.float32)
    copy = room[-room.ctypes.data % 64 // 4 :][: len(values)]
    copy[:] = values
    return copy


def _start_worker(weights, width, cores, solvers, example, ready):
    global _weights, _activations
    os.sched_setaffinity(0, {cores.get()})
    _weights, _activations = _aligned(weights), _aligned(np.zeros(2 * N * width))
    for solver in solvers:
        _solve(solver, np.array([0, 1.0]), 1e-3, 1e-4, example)
    # SciPy asks for the Jacobian only once a run is stiff.
    scipy_jacobian.compile(scipy_rate.signatures[0])
    # numbalsoda prints a line for each run that stalls.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    ready.wait()


def _solve(solver, times, rtol, atol, problem):
    """The error curve, the time at which the run ended, and the CPU seconds taken."""
    p, error = np.array(problem).copy(), np.full(len(times), np.nan)
    p["weights"], p["activations"] = _weights.ctypes.data, _activations.ctypes.data
    started = time.process_time()
    for factor, most_steps in _ATTEMPTS:
        y = solver(p, p["start"][: p["states"]].copy(), times, factor * rtol, factor * atol, most_steps)
        if p["escaped"]:
            break
        if y is not None:
            error = np.linalg.norm(p["matrix"] @ y[:, :_D1].reshape(-1, 2, N, 3), axis=(2, 3)).sum(1)
            break
    return error, min(float(p["t"]), times[-1]), time.process_time() - started


class Workers:
    """One process a core. Only the solves' CPU time counts, and it is credited with perfect scaling over the cores.

    Each of `solvers` takes a `PROBLEM`, the start, the saved times, `rtol`, `atol` and the most steps. It returns the
    states, or `None` if it fails. `instances` is a float64 batch.
    """

    def __init__(self, solvers, instances, controller, escape):
        self.problems, self.times = _problems(instances, controller), np.asarray(instances.times)
        self.problems["escape"], self.problems["boundary_layer"] = escape, 1e-2
        weights, width = [], 0
        if controller.network:
            layers = controller.network.prepared().layers
            weights = np.concatenate([np.ravel(part) for matrix, bias in layers for part in (matrix.mT, bias)])
            copies, width = layers[0][1].shape
            self.problems["copies"], self.problems["depth"], self.problems["width"] = copies, len(layers), width
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        context, self.cores = multiprocessing.get_context("spawn"), sorted(os.sched_getaffinity(0))
        free, ready = context.Queue(), context.Barrier(len(self.cores) + 1)
        for core in self.cores:
            free.put(core)
        arguments = weights, width, free, list(solvers), self.problems[0], ready
        self.pool = context.Pool(len(self.cores), _start_worker, arguments)
        ready.wait(timeout=300)

    def run(self, solver, count, rtol, atol, layer):
        """The error curves, the times at which the runs ended, and the seconds taken."""
        self.problems["boundary_layer"] = layer
        job = functools.partial(_solve, solver, self.times, rtol, atol)
        error, end_time, seconds = zip(*self.pool.map(job, self.problems[:count]), strict=True)
        return np.array(error), np.array(end_time), sum(seconds) / len(self.cores)
