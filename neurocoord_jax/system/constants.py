"""What one run holds fixed, its scheduled changes included."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from neurocoord_jax.control.contract import Compensator, Controller
from neurocoord_jax.problem.arrays import count_reached, pick
from neurocoord_jax.problem.events import Fault, with_faults
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.system import sampled
from neurocoord_jax.system.loop import ClosedLoop, State
from neurocoord_jax.system.survey import Survey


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

    @classmethod
    def of(cls, instance: Instance, shared: Controller, gains: dict[str, Array], survey: Survey) -> "RunConstants":
        network = None if shared.network is None else shared.network.for_run(instance)
        loop, start = ClosedLoop.start(instance, _own_controller(shared, gains, network), survey)
        formations, switches, hardware = instance.formations, instance.switches, instance.hardware
        graphs = [instance.graph, *(switch.graph for switch in switches)]
        changing: dict[str, Any] = dict.fromkeys(("controller", "epoch", "graph", "places"))
        return cls(
            loop=dataclasses.replace(loop, **changing),
            start=start,
            gains=gains,
            network=network,
            places=Schedule.of([each.places for each in formations], [each.start for each in formations[1:]]),
            graphs=Schedule.of(
                [(graph, graph.cut_off() if switches else None) for graph in graphs],
                [switch.start for switch in switches],
            ),
            faults=instance.faults,
            hardware=None if hardware is None else sampled.Setup(hardware, jax.random.key_data(instance.key)),
        )

    def closed_loop(self, shared: Controller, since: Array, epoch: Array) -> ClosedLoop:
        """The loop after all changes up to the time `since`."""
        graph, cut_off = self.graphs.at(since)
        return dataclasses.replace(
            self.loop,
            controller=_own_controller(shared, self.gains, self.network),
            epoch=epoch,
            graph=graph,
            cut_off=cut_off,
            places=self.places.at(since),
            agents=with_faults(self.loop.agents, self.faults, since),
        )

    @property
    def changes(self) -> Float[Array, " changes"]:
        """The times at which the formation, the graph or a plant changes."""
        faults = jnp.asarray([fault.start for fault in self.faults], float)
        return jnp.concatenate([self.places.starts[1:], self.graphs.starts[1:], faults])

    def next_change(self, since: Array) -> Array:
        return jnp.min(jnp.where(self.changes > since, self.changes, jnp.inf), initial=jnp.inf)
