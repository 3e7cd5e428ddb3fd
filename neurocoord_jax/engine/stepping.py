"""Advancing one run by one step: step sizes, formation switches, saving, and the verdict.

Single runs, sweeps and gradients all repeat `advance`. Saved values are interpolated, so the steps of a run
do not depend on what is saved.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Compensator, Controller
from neurocoord_jax.control.team import check_law
from neurocoord_jax.problem.arrays import count_reached, pick, select
from neurocoord_jax.problem.events import Fault
from neurocoord_jax.problem.graphs import SparseGraph
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.problem.settings import SolverSettings
from neurocoord_jax.solvers import methods
from neurocoord_jax.solvers.implicit_feedback import sliding_onset
from neurocoord_jax.solvers.implicit_feedback.sdirk import ImplicitFeedback
from neurocoord_jax.system import sampled
from neurocoord_jax.system.loop import ClosedLoop, State
from neurocoord_jax.system.metrics import Metrics, Status, Tally

RUNNING = -1
FIRST_DT = 1e-3
_LEAST_DT = 1e-25
"""A step that still fails at this length has met a singularity, and its run has diverged."""

Recorder = Callable[[ClosedLoop, Array, State, Array], Any]
"""What to save, given the loop, the time since its epoch, the state and the input."""


def check_job(instance: Instance, controller: Controller) -> diffrax.AbstractSolver:
    """Refuse a controller or a solver that does not fit the instance, and return the solver."""
    controller.check_fits(*instance.team)
    check_law(controller, instance)
    return methods.choose_solver(instance.solver)


class Plan(eqx.Module):
    """What all runs of a job share."""

    controller: Controller
    times: Float[Array, " T"]
    record: Recorder | None = eqx.field(static=True)
    window: int = eqx.field(static=True)
    """How many times one pass can save. A step that covers more is passed over again."""
    duration: float = eqx.field(static=True)
    settings: SolverSettings = eqx.field(static=True)
    solver: diffrax.AbstractSolver = eqx.field(static=True)
    followers: int = eqx.field(static=True)
    sparse: bool = eqx.field(static=True)
    single_threaded: bool = eqx.field(static=True)
    """Steps may make large batched LAPACK calls, which can deadlock on a CPU when two programs run at once."""
    max_steps: int = eqx.field(static=True)
    """The settings' limit, plus one step for each sample."""
    controlled: bool = eqx.field(static=True)
    """Our solver chooses the steps, and the input is not held."""

    @classmethod
    def make(
        cls, instance: Instance, controller: Controller, record: Recorder | None = None, times: Any = None
    ) -> "Plan":
        """Check the controller against the instance (or a scenario's template), and prepare it."""
        solver = check_job(instance, controller)
        if controller.network is not None:
            controller = eqx.tree_at(lambda c: c.network, controller, controller.network.prepared())
        times = np.zeros(0) if record is None else instance.times if times is None else times
        window = int(np.clip(0.25 * len(times) / instance.duration, 1, 64))
        controller, times = jax.tree.map(jnp.asarray, (controller, times))
        steps = instance.solver.max_steps + (instance.hardware.most_samples if instance.hardware else 0)
        sparse = isinstance(instance.graph, SparseGraph)
        single_threaded = isinstance(solver, diffrax.AbstractImplicitSolver)
        single_threaded |= not instance.agents.built_in and instance.team[1] > 4
        controlled = isinstance(solver, ImplicitFeedback) and instance.solver.dt is None and instance.hardware is None
        fixed = (
            instance.duration,
            instance.solver,
            solver,
            instance.team[0],
            sparse,
            single_threaded,
            steps,
            controlled,
        )
        return cls(controller, times, record, window, *fixed)

    @property
    def expensive(self) -> bool:
        """Whether the network costs far more than the rest of a step."""
        return self.controller.network is not None and self.controller.network.expensive

    @property
    def strides(self) -> bool:
        """Whether a sweep evaluates the network once for several steps."""
        return self.expensive and self.controlled

    @property
    def max_passes(self) -> int:
        return self.max_steps + len(self.times) // self.window + 1


class Schedule(NamedTuple):
    """Values that apply in turn, stacked along a leading axis, and the times at which they start."""

    values: Any
    starts: Float[Array, " S"]

    @classmethod
    def of(cls, values: list[Any], changes: list[Array]) -> "Schedule":
        return cls(jax.tree.map(lambda *x: jnp.stack(x), *values), jnp.asarray([0, *changes], float))

    def at(self, t: Array) -> Any:
        return jax.tree.map(lambda table: pick(table, count_reached(self.starts[1:], t)), self.values)


class RunConstants(NamedTuple):
    """What one run holds fixed. Its controller is the plan's, with these gains and perhaps this network."""

    loop: ClosedLoop
    gains: dict[str, Array]
    network: Compensator | None
    places: Schedule
    graphs: Schedule
    faults: tuple[Fault, ...]
    hardware: sampled.Setup | None

    def closed_loop(self, plan: Plan, since: Array, epoch: Array) -> ClosedLoop:
        """The loop after all changes up to the time `since`."""
        controller, agents = plan.controller.with_gains(self.gains), self.loop.agents
        if self.network is not None:
            controller = eqx.tree_at(lambda law: law.network, controller, self.network)
        for fault in self.faults:
            agents = fault.applied(agents, since)
        graph, cut_off = self.graphs.at(since)
        changing = {"graph": graph, "cut_off": cut_off, "places": self.places.at(since), "agents": agents}
        return dataclasses.replace(self.loop, controller=controller, epoch=epoch, **changing)

    def next_change(self, since: Array) -> Array:
        faults = jnp.asarray([fault.start for fault in self.faults], float)
        times = jnp.concatenate([self.places.starts[1:], self.graphs.starts[1:], faults])
        return jnp.min(jnp.where(times > since, times, jnp.inf), initial=jnp.inf)


class Position(NamedTuple):
    """Where one run stands. Only an accepted step changes it."""

    t: Array
    t_low: Array
    """What rounding has dropped from `t`. The last steps of an escape are far below float32's resolution."""
    y: State
    input: Array
    memory: Any
    tally: Tally
    radio: sampled.Radio | None
    since: Array
    """The time of the last change of formation, graph or plant."""
    fresh: Array
    """The run has just started or changed, so the next step has no length: it finds the input."""


class Progress(NamedTuple):
    at: Position
    dt: Array
    steps: Array
    status: Array
    saved: Array
    records: Any


class Decision(NamedTuple):
    h: Array
    accepted: Array


def begin(plan: Plan, instance: Instance, gains: dict[str, Array] | None = None) -> tuple[RunConstants, Progress]:
    """A run at time 0. `gains` replace those of the plan's controller for this run."""
    gains, zero, count = gains or {}, jnp.zeros(()), jnp.zeros((), jnp.int32)
    controller = plan.controller.with_gains(gains)
    network = None if controller.network is None else controller.network.for_run(instance)
    if network is not None:
        controller = eqx.tree_at(lambda law: law.network, controller, network)
    loop, y = ClosedLoop.start(instance, controller)
    formations = instance.formations
    graphs = [instance.graph, *(switch.graph for switch in instance.switches)]
    changing: Any = dict.fromkeys(("controller", "epoch", "graph", "places"))
    constants = RunConstants(
        dataclasses.replace(loop, **changing),
        gains,
        network,
        Schedule.of([formation.places for formation in formations], [formation.start for formation in formations[1:]]),
        Schedule.of(
            [(graph, graph.cut_off() if instance.switches else None) for graph in graphs],
            [switch.start for switch in instance.switches],
        ),
        instance.faults,
        None if instance.hardware is None else sampled.Setup(instance.hardware, jax.random.key_data(instance.key)),
    )
    u, memory = jnp.zeros_like(y.delta), methods.initial_memory(plan.solver, loop, y)
    radio = None if constants.hardware is None else sampled.Radio.start(constants.hardware, loop, y)
    at = Position(zero, zero, y, u, memory, Tally.start(loop, y), radio, zero, jnp.array(True))
    records = None
    if plan.record is not None:
        one = jax.eval_shape(plan.record, loop, zero, y, u)
        records = jax.tree.map(lambda x: jnp.zeros((len(plan.times), *x.shape), x.dtype), one)
    return constants, Progress(at, zero + (plan.settings.dt or FIRST_DT), count, count + RUNNING, count, records)


class Saving(NamedTuple):
    """The rows that one step saves, and their places among the saved times. A place past the end is not due."""

    slots: Array
    rows: Any


def _due(plan: Plan, loop: ClosedLoop, p: Progress, step: methods.Attempt, h: Array, until: Array) -> tuple:
    """A window of the times before `until`, the count saved after it, and whether more of those times are left."""
    assert plan.record is not None
    record, size = plan.record, len(plan.times)
    slots = p.saved + jnp.arange(plan.window + 1, dtype=jnp.int32)
    times = jnp.where(slots < size, plan.times[jnp.minimum(slots, size - 1)], jnp.inf)
    due = times < until
    local = jnp.clip(times[:-1] - p.at.t - p.at.t_low, 0, h)
    rows = jax.vmap(lambda t: record(loop, t, *step.between(t)))(local)
    return Saving(jnp.where(due[:-1], slots[:-1], size), rows), p.saved + jnp.sum(due[:-1], dtype=jnp.int32), due[-1]


def _fastest(y: State) -> Array:
    return jnp.max(jnp.sum(y.actuated**2, axis=1))


def advance(
    plan: Plan, constants: RunConstants, p: Progress, forced: Decision | None = None, room: Array | float = np.inf
) -> tuple[Progress, Decision]:
    """`take_step`, with what it saves put into the run's records."""
    p, decision, saving = take_step(plan, constants, p, forced, room)
    if saving is None:
        return p, decision
    records = jax.tree.map(lambda old, new: old.at[saving.slots].add(new, mode="drop"), p.records, saving.rows)
    return p._replace(records=records), decision


def take_step(
    plan: Plan, constants: RunConstants, p: Progress, forced: Decision | None = None, room: Array | float = np.inf
) -> tuple[Progress, Decision, Saving | None]:
    """Try one step of at most `room`, or repeat a `forced` decision. A run that has ended, or whose room is
    negative, stays as it is."""
    settings, at, running = plan.settings, p.at, (p.status == RUNNING) & (room >= 0)
    loop = constants.closed_loop(plan, at.since, at.t)
    change = constants.next_change(at.since)
    stop = jnp.minimum(jnp.minimum(change, plan.duration), loop.leader.next_break(at.t))
    y0, u0, radio, jumped = at.y, at.input, at.radio, at.fresh
    if constants.hardware is not None:
        y0, u0, radio = sampled.sample_if_due(constants.hardware, loop, y0, u0, radio)
        loop, jumped = dataclasses.replace(loop, held=u0), jnp.array(True)
        stop = jnp.minimum(stop, radio.next_time)
    stop = jax.lax.stop_gradient(stop)
    left = jnp.maximum(stop - at.t - at.t_low, 0)
    room = jnp.where(left <= 1.001 * room, left, room)
    if forced is None:
        h = jnp.where(room <= 1.001 * p.dt, room, p.dt if settings.dt else jnp.minimum(p.dt, room / 2))
        h = jnp.where(running & ~at.fresh, h, 0)
    else:
        # A rejected step may overflow, and 0 × inf would poison the gradient: never repeat one.
        h = jnp.where(forced.accepted, forced.h, 0)
        if plan.controlled:
            # The end of an escape is compared at a fixed time.
            calm = _fastest(y0) < (settings.escape / 10) ** 2
            stretched = h + sliding_onset.stretch(loop, y0, at.memory.end.rate, jnp.where(calm, h, 0))
            h = jnp.where(h > 0, jnp.where(h >= left, left, stretched), h)
    step = methods.attempt(plan.solver, settings, loop, h, y0, u0, at.memory, jumped)
    accepted = running & (step.error <= 1) if forced is None else forced.accepted

    arrived = h >= left
    t = jnp.where(arrived, stop, at.t + (h + at.t_low))
    t_low = jnp.where(arrived, 0, (h + at.t_low) - (t - at.t))
    switching = arrived & (stop >= change)
    finished = arrived & (stop >= plan.duration) & ~switching
    saving, saved, repeat = None, p.saved, jnp.array(False)
    if plan.record is not None:
        until = jnp.where(accepted, jnp.where(finished, jnp.inf, t), -jnp.inf)
        saving, saved, repeat = _due(plan, loop, p, step, h, until)
    moved = accepted & ~repeat

    y, since = step.y, jnp.where(switching, stop, at.since)
    tally = at.tally.after(loop, h, y0, y, step.inputs, settings.settling_band)
    if len(constants.places.starts) > 1:
        y = y._replace(delta=y.delta + (loop.places - constants.places.at(since)))
    at = select(moved, Position(t, t_low, y, step.inputs[1], step.memory, tally, radio, since, switching), at)

    dt = p.dt
    if settings.dt is None:
        factor = 0.85 * step.error ** (-1 / plan.solver.error_order(methods.TERM))  # type: ignore[operator]
        proposal = h * jnp.clip(jnp.where(jnp.isnan(factor), 0, factor), 0.1, 4)
        # A step that a stop cut short says little about the next one.
        proposal = jnp.where(accepted & (h >= room), jnp.maximum(proposal, dt), proposal)
        dt = jnp.where(p.at.fresh | repeat | ~running, dt, jnp.minimum(proposal, settings.max_dt))
        dt = jnp.where(moved & switching, FIRST_DT, dt)

    steps = p.steps + (running & ~repeat)
    stuck = ~accepted & ((settings.dt is not None) | (h < _LEAST_DT)) & (forced is None)
    status = jnp.where(steps >= plan.max_steps, Status.step_limit.value, RUNNING)
    status = jnp.where(moved & finished, Status.ok.value, status)
    status = jnp.where((moved & (_fastest(y) > settings.escape**2)) | stuck, Status.diverged.value, status)
    status = jnp.where(running, status, p.status)
    return Progress(at, dt, steps, status, saved, p.records), Decision(h, accepted), saving


class Outcome(NamedTuple):
    status: Array
    end_time: Array
    steps: Array
    metrics: Metrics
    growing: Array
    discrepancy: Array
    records: Any
    """NaN at the times that the run did not reach."""


def blank_unreached(records: Any, saved: Array) -> Any:
    def blank(rows: Array) -> Array:
        reached = (jnp.arange(len(rows)) < saved).reshape((-1,) + (1,) * (rows.ndim - 1))
        return jnp.where(reached, rows, jnp.nan)

    return jax.tree.map(blank, records)


def metrics_so_far(plan: Plan, p: Progress) -> Metrics:
    return p.at.tally.metrics(p.at.y, None if p.at.radio is None else p.at.radio.variation / plan.duration)


def outcome(plan: Plan, p: Progress) -> Outcome:
    metrics = jax.tree.map(lambda x: jnp.where(p.status == Status.ok.value, x, jnp.nan), metrics_so_far(plan, p))
    return Outcome(
        p.status, p.at.t, p.steps, metrics, p.status > 9, p.at.t * jnp.nan, blank_unreached(p.records, p.saved)
    )
