"""What one run holds fixed, its scheduled changes included."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Compensator, Controller
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem import values
from neurocoord_jax.problem.arrays import count_reached, pick, select_rows
from neurocoord_jax.problem.errors import disagreement
from neurocoord_jax.problem.events import Fault, with_faults
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.system import sampled
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.metrics import Metrics
from neurocoord_jax.system.monitors import FunctionMonitor, Monitor
from neurocoord_jax.system.standard_monitors import monitors_for
from neurocoord_jax.system.start import followers
from neurocoord_jax.system.state import State
from neurocoord_jax.system.survey import Survey
from neurocoord_jax.system.survey import survey as survey_of


class Schedule(NamedTuple):
    """Values that apply in turn, stacked along a leading axis, and the times at which they start."""

    values: Any
    starts: Float[Array, " S"]

    @classmethod
    def of(cls, values: list[Any], changes: list[Array]) -> "Schedule":
        return cls(jax.tree.map(lambda *x: jnp.stack(x), *values), jnp.asarray([0, *changes], float))

    def at(self, t: Array) -> Any:
        return jax.tree.map(lambda table: pick(table, count_reached(self.starts[1:], t)), self.values)


def _own_controller(shared: Controller, gains: dict[str, Array], network: Compensator | None) -> Controller:
    controller = shared.with_gains(gains)
    return controller if network is None else eqx.tree_at(lambda law: law.network, controller, network)


class RunConstants(NamedTuple):
    """One run's model. Its controller is one that all runs share, with these gains and perhaps this network."""

    loop: ClosedLoop
    """Without the parts that change."""
    start: State
    gains: dict[str, Array]
    network: Compensator | None
    places: Schedule
    graphs: Schedule
    faults: tuple[Fault, ...]
    hardware: sampled.Setup | None
    monitors: dict[str, Monitor]
    arrivals: tuple[Array, Any] | None
    """If followers join later, the positions and any velocities with which they do."""

    @classmethod
    def of(cls, instance: Instance, shared: Controller, gains: dict[str, Array], survey: Survey) -> "RunConstants":
        network = None if shared.network is None else shared.network.for_run(instance)
        loop, start = ClosedLoop.start(instance, _own_controller(shared, gains, network), survey)
        formations, switches, hardware = instance.formations, instance.switches, instance.hardware
        graphs = [(loop.graph, loop.present, loop.graph.cut_off() if switches else loop.cut_off)]
        for k, switch in enumerate(switches, 1):
            present = None if instance.present is None else instance.present[k] > 0
            graphs.append((switch.graph, present, switch.graph.cut_off()))
        changing: dict[str, Any] = dict.fromkeys(
            ("controller", "epoch", "since", "graph", "places", "present", "cut_off")
        )
        return cls(
            loop=dataclasses.replace(loop, **changing, within_step=True),
            start=start,
            gains=gains,
            network=network,
            places=Schedule.of([each.places for each in formations], [each.start for each in formations[1:]]),
            graphs=Schedule.of(graphs, [switch.start for switch in switches]),
            faults=instance.faults,
            hardware=None if hardware is None else sampled.Setup(hardware, jax.random.key_data(instance.key)),
            monitors=monitors_for(instance, loop, start),
            arrivals=None if instance.present is None else followers(instance)[:2],
        )

    def closed_loop(self, shared: Controller, since: Array, epoch: Array) -> ClosedLoop:
        """The loop after all changes up to the time `since`."""
        graph, present, cut_off = self.graphs.at(since)
        return dataclasses.replace(
            self.loop,
            controller=_own_controller(shared, self.gains, self.network),
            epoch=epoch,
            since=since,
            graph=graph,
            present=present,
            cut_off=cut_off,
            places=self.places.at(since),
            agents=with_faults(self.loop.agents, self.faults, since),
        )

    def after_change(self, loop: ClosedLoop, h: Array, y: State, since: Array) -> State:
        """The state at the end of a step, once all changes up to the time `since` have been made."""
        places = self.places.at(since)
        if len(self.places.starts) > 1:
            y = y._replace(delta=y.delta + (loop.places - places))
        if self.arrivals is None or loop.present is None:
            return y
        (position, velocity), leader, present = self.arrivals, loop.motion(h, y), self.graphs.at(since)[1]
        rate = None if velocity is None else velocity - leader.velocity[None]
        arriving = (disagreement(position, leader.position, places), rate)
        rows = select_rows(present & ~loop.present, arriving, (y.delta, y.delta_rate))
        delta, rate = select_rows(present, rows, optax.tree.zeros_like(rows))
        return y._replace(delta=delta, delta_rate=rate)

    @property
    def stopping(self) -> dict[str, FunctionMonitor]:
        """The monitors whose first time ends the run."""
        return {name: m for name, m in self.monitors.items() if isinstance(m, FunctionMonitor) and m.metric.stop}

    def guards(self, loop: ClosedLoop, t: Array, y: State, u: Array) -> Float[Array, " guards"]:
        """The numbers that make a law jump, or the run end, as soon as they are positive."""
        levels = [jnp.where(m.is_open(loop.time(t)), m.level(loop, t, y, u), -1) for m in self.stopping.values()]
        if loop.controller.is_triggered and loop.held is None:
            levels.append(loop.triggers(t, y))
        return jnp.hstack(levels)

    @property
    def changes(self) -> Float[Array, " changes"]:
        """The times at which the formation, the graph or a plant changes."""
        faults = jnp.asarray([fault.start for fault in self.faults], float)
        return jnp.concatenate([self.places.starts[1:], self.graphs.starts[1:], faults])

    def next_change(self, since: Array) -> Array:
        return jnp.min(jnp.where(self.changes > since, self.changes, jnp.inf), initial=jnp.inf)


def metric_names(scenario: Scenario, controller: Controller) -> list[str]:
    """The metrics that this job's runs will have, without running any."""
    found = survey_of(scenario.template, controller)

    def monitors(key: Array) -> dict[str, Monitor]:
        return RunConstants.of(values.draw(scenario.template, key), controller, {}, found).monitors

    return list(Metrics.of(jax.eval_shape(monitors, jax.random.key(0))).measured())


def check_success(scenario: Scenario, controller: Controller) -> None:
    """Refuse a limit on one of the metrics that only some controllers give."""
    asked = scenario.success.keys() & {"messages", "time_outside", "infeasible_time"}
    for name in asked and asked - set(metric_names(scenario, controller)):
        raise InputError(f"success.{name} limits a metric that runs under {type(controller).__name__} do not have")
