"""The closed loop: plants and laws, written for one agent, on a graph.

This is the system contract. Solvers and the engine know a run only through a `ClosedLoop` and its `State`: its start,
its rate, its switches and jumps, and, where the plant allows one, an implicit stage.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from neurocoord_jax.control import team
from neurocoord_jax.control.contract import Controller, Observation
from neurocoord_jax.problem.actuators import Actuator
from neurocoord_jax.problem.arrays import each_times, epsilon, norm, typical
from neurocoord_jax.problem.forces import Force, PairForce, RandomForce, pair_forces
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.problem.plants import mass_of
from neurocoord_jax.problem.vehicles.contract import as_floats
from neurocoord_jax.system import ramps, start
from neurocoord_jax.system.places import Heading, MovingPlaces
from neurocoord_jax.system.state import Evaluation, State
from neurocoord_jax.system.survey import PARTS, SURFACE, Survey
from neurocoord_jax.system.survey import survey as survey_of
from neurocoord_jax.system.switches import Switch, Watched
from neurocoord_jax.system.team import Team

_GAINS = ("linear", "switching")
_ROUNDING = 30
"""Spacings of floating-point numbers that a rate's rounding may come to."""


class ClosedLoop(Team):
    """One instance under one controller, between two changes. Its time `t` counts from `epoch`.

    Example:
        Any diffrax solver can integrate a loop that has no scheduled changes, samples or triggers:

        >>> import diffrax, neurocoord_jax as nc
        >>> instance = nc.load_scenario("stabilization").sample(jax.random.key(0))
        >>> loop, start = ClosedLoop.start(instance, nc.PD())
        >>> term = diffrax.ODETerm(vector_field)
        >>> end = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 0.01, 1e-3, start, args=loop).ys
    """

    actuator: Actuator | None = None
    saturation: Float[Array, ""] | None = None
    forces: tuple[Force, ...] = ()
    force_keys: tuple[Array, ...] = ()
    held: Float[Array, "N m"] | None = None
    """In the sampled mode, the input. The controller then rests."""
    vehicle_rounding: Float[Array, ""] | None = None
    """Of the rate of a vehicle's output, at the start."""
    within_step: bool = eqx.field(static=True, default=False)
    """Whether no time that it will see lies beyond its `next_break`."""

    @classmethod
    def start(
        cls, instance: Instance, controller: Controller, survey: Survey | None = None
    ) -> tuple["ClosedLoop", State]:
        """The loop at time 0, and its state."""
        zero, graph, survey = jnp.zeros(()), start.first_graph(instance), survey or survey_of(instance, controller)
        loop = cls(
            graph=graph,
            leader=instance.leader.prepared(),
            agents=instance.agents,
            places=instance.formations[0].places,
            origin=instance.origin,
            controller=controller,
            epoch=zero,
            since=zero,
            survey=survey,
            moving_places=MovingPlaces.of(instance),
            link_range=instance.link_range,
            safety=instance.safety and instance.safety.with_range(survey.avoidance, graph.followers),
            camps=instance.camps,
            present=None if instance.present is None else instance.present[0] > 0,
            error_graph=start.union_graph(instance),
            cut_off=None if instance.camps is None else graph.cut_off(),
            actuator=instance.actuator,
            saturation=None if instance.hardware is None else instance.hardware.saturation,
            forces=instance.forces,
            force_keys=start.force_keys(instance),
        )
        y = start.team_state(instance, loop.leader)
        y = y._replace(delta=loop.only_present(y.delta), delta_rate=loop.only_present(y.delta_rate))
        if loop.moving_places is not None and any(loop.moving_places.turning):
            y = y._replace(heading=Heading.start(loop.motion(zero, y)))
        if y.vehicle is not None:
            loop = dataclasses.replace(loop, vehicle_rounding=start.vehicle_rounding(instance, y))
        seen = loop.sense(zero, y) if controller.looks_at_start else None
        return loop, y._replace(law=team.initial_states(controller, graph.followers, seen))

    @property
    def has_implicit_stage(self) -> bool:
        """Whether the feedback can be solved implicitly, by `explicit`, `surface` and `rates`."""
        return self.survey.directly_actuated and self.held is None

    def no_input(self) -> Float[Array, "N m"]:
        return jnp.zeros((len(self.places), self.agents.input_size(len(self.origin))))

    def without_network(self) -> "ClosedLoop":
        return eqx.tree_at(lambda loop: loop.controller.network, self, None, is_leaf=lambda x: x is None)

    def next_break(self, t: Array) -> Array:
        """The first time after `t` at which a built-in part of the model is not smooth."""
        containment = self.moving_places and self.moving_places.containment
        parts: list[Any] = [self.leader, *(containment.others if containment else ())]
        parts += [force for force in self.forces if isinstance(force, RandomForce)]
        return functools.reduce(lambda a, b: jnp.where(b < a, b, a), (part.next_break(t) for part in parts))

    def shaping(self, t: Any = None, y: Any = None) -> team.Shaping:
        """The filter knows a plant's `f` and `g` at the state `y`. A vehicle it takes to do as its input says."""

        def plant() -> tuple[Array, Array]:
            return jax.vmap(self.part("f"))(*self._here(t, y)), self._gain(t, y)

        limit, known = None if self.actuator is None else self.actuator.limit, y is not None and y.vehicle is None
        return team.Shaping(limit, self.saturation, self.safety, self.survey.avoidance, plant if known else None)

    def is_unsafe(self, t: Array, y: State, u: Array) -> Bool[Array, ""]:
        return self.shaping(t, y).is_unsafe(self.sense(t, y), u)

    def commands(self, seen: Observation, y: State) -> Any:
        command = self.shaping().shifted(team.commands(self.controller, seen, y.law, self.part("command")), seen)
        if self.ramp_widths is not None and SURFACE in self.ramp_widths:
            command = command._replace(layer=jnp.maximum(command.layer, self.ramp_widths[SURFACE][0] / 2))
        return command

    def surface(self, t: Array, y: State, command: Any) -> Array:
        return team.surface(self.sense(t, y), command)

    def input(self, t: Array, y: State) -> tuple[Float[Array, "N m"], Array | None]:
        """The input, and the `e` of its commands, which is `None` while it is held."""
        if self.held is not None:
            return self.held, None
        seen = self.observe(t, y)
        command = self.commands(seen, y)
        e = team.surface(seen, command)
        return self.only_present(self.shaping(t, y).inputs(command, e, seen)), e

    def _pairs(self, position: Array) -> Bool[Array, "N N"]:
        others = ~jnp.eye(len(position), dtype=bool)
        return others if self.present is None else others & self.present[None]

    def _force(self, t: Array, y: State) -> Float[Array, "N n"]:
        position, total = self.places + y.delta, jnp.zeros_like(y.delta)
        for force, key in zip(self.forces, self.force_keys, strict=True):
            if isinstance(force, RandomForce):
                total += force.at(self.time(t), self.epoch if self.within_step else self.time(t), key)
            elif isinstance(force, PairForce):
                total += pair_forces(force, position, self._pairs(position))
        return total

    def _here(self, t: Array, y: State) -> tuple:
        """The arguments of every agent's `f` and `g`."""
        return self.agents, *self.absolute(t, y), jnp.broadcast_to(self.time(t), (len(y.delta),))

    def _gain(self, t: Array, y: State) -> Array:
        return jnp.asarray(jax.vmap(self.part("g"))(*self._here(t, y)), float)

    def _leader_rate(self, t: Array, y: State) -> Float[Array, "1 n"]:
        """The leader's part in the rate of the actuated state."""
        motion = self.motion(t, y)
        return (motion.velocity if y.delta_rate is None else motion.acceleration)[None]

    def _drift(self, t: Array, y: State) -> Array:
        """A plant's rate of the actuated state without input."""
        drift = jax.vmap(self.part("f"))(*self._here(t, y)) - self._leader_rate(t, y)
        return drift + each_times(self._gain(t, y), self._force(t, y)) if self.forces else drift

    def _response(self, t: Array, y: State, applied: Array) -> tuple[Array, Any]:
        """The rates of the actuated state and of the vehicles' own."""
        if y.vehicle is None:
            return self._drift(t, y) + each_times(self._gain(t, y), applied), None

        def one(agent: Any, state: Any, u: Array, force: Array) -> tuple[Array, Any]:
            rate = as_floats(self.part("vehicle")(agent, state, u, self.time(t)))
            if self.forces:
                rate = optax.tree.add(rate, agent.response(state, force))
            return agent.rate_of_output(state, rate, 1 if y.delta_rate is None else 2), rate

        output, rate = jax.vmap(one)(self.agents, y.vehicle, applied, self._force(t, y))
        return output - self._leader_rate(t, y), rate

    def mass(self, t: Array, y: State) -> Array:
        """Each plant's `g⁻¹`, a number or a matrix. NaN where `g` is not positive definite."""
        return jax.vmap(mass_of)(self._gain(t, y))

    def is_lost(self, t: Array, y: State) -> Bool[Array, ""]:
        """Whether some plant's `g` is not positive definite here."""
        return jnp.array(False) if y.vehicle is not None else jnp.isnan(jnp.sum(self.mass(t, y)))

    def explicit(self, t: Array, y: State) -> tuple[Any, Array, Array]:
        """The commands, the force that they leave to the feedback, and each agent's mass."""
        seen, mass = self.observe(t, y), self.mass(t, y)
        command = self.commands(seen, y)
        if not self.controller.built_in:
            # Only feedback that opposes the error can be solved implicitly, so a negative gain joins the feedforward.
            gains = {name: jnp.where(getattr(command, name) < 0, getattr(command, name), 0) for name in _GAINS}
            pushing = team.feedback_force(command._replace(**gains), team.surface(seen, command))
            rest = {name: getattr(command, name) - gains[name] for name in _GAINS}
            command = command._replace(feedforward=command.feedforward - pushing, **rest)
        return command, each_times(mass, self._drift(t, y)) + command.feedforward, mass

    def rounding(self, y: State, time_scale: Array) -> Array:
        """How large the actuated state can get from rounding alone, where the law cancels the drift exactly."""
        zero = jnp.zeros_like(time_scale)
        if self.vehicle_rounding is not None:
            return _ROUNDING * self.vehicle_rounding * time_scale
        if self.controller.built_in and not self.controller.privileged:
            return zero
        command, push, mass = self.without_network().explicit(zero, y)
        cancelled = jnp.minimum(norm(command.feedforward, axis=1), norm(push - command.feedforward, axis=1))
        damping = typical(mass) / time_scale + command.linear * self.graph.degree
        return _ROUNDING * epsilon() * jnp.max(cancelled / damping)

    def rates(self, t: Array, y: State, x: Array, e: Array | None, u: Array, vehicle: Any = None) -> Evaluation:
        """The whole rate, given those of the actuated state and the vehicles. Without `e`, the laws' states rest."""
        if e is None:
            law = optax.tree.zeros_like(y.law)
        else:
            law = team.each_agent(self.controller, len(e), self.part("law_rate"), self.observe(t, y), y.law, e)
        lag: Any = self.actuator and self.actuator.lag
        lagging = None if y.actuator is None else (u - y.actuator) / lag
        x, u, law, vehicle, lagging = self.only_present((x, u, law, vehicle, lagging))
        rate = State(
            delta=y.delta_rate,
            delta_rate=y.delta_rate,
            law=law,
            leader=self.part("leader_rate")(self.leader, self.time(t), y.leader),
            error_integral=self.error(y, t),
            control_energy=jnp.sum(u * u),
            vehicle=vehicle,
            actuator=lagging,
            heading=optax.tree.zeros_like(y.heading),
        )
        return Evaluation(rate.with_actuated(x), u)

    def evaluate(self, t: Array, y: State, disturbance: Array | None = None) -> Evaluation:
        """The right-hand side as the papers print it. A `disturbance` adds to what the plants get."""
        u, e = self.input(t, y)
        applied = u if y.actuator is None else y.actuator
        x, vehicle = self._response(t, y, applied if disturbance is None else applied + disturbance)
        return self.rates(t, y, x, e, u, vehicle)

    def triggers(self, t: Array, y: State) -> Float[Array, " N"]:
        """In the continuous mode, an agent's law jumps as soon as its number here is positive."""
        levels = team.triggers(self.controller, self.observe(t, y), y.law)
        return levels if self.present is None else jnp.where(self.present, levels, -1)

    def after_step(self, h: Array, y: State) -> tuple[State, Array]:
        """The state after what happens between two steps, and how many laws have jumped."""
        jumps = jnp.zeros_like(h)
        if y.heading is not None:
            y = y._replace(heading=y.heading.after(self.motion(h, y)))
        if self.controller.is_triggered and self.held is None:
            due = self.triggers(h, y) > 0
            y, jumps = (
                y._replace(law=team.jumped(self.controller, self.observe(h, y), y.law, due)),
                jumps + jnp.sum(due),
            )
        return y, jumps

    def watch(self, names: Sequence[str], t: Array, y: State) -> dict[str, Watched]:
        """These parts' switches, for all agents."""
        return {name: self._watch(name, t, y) for name in names}

    def _watch(self, name: str, t: Array, y: State) -> Watched:
        def surface() -> Array:
            seen = self.observe(t, y)
            return team.surface(seen, self.without_network().commands(seen, y))

        if name == SURFACE:
            return Watched(None, [], [Switch(surface(), None, centred=True)], sharp=False)
        watched = functools.partial(PARTS[name].watched, (self.ramp_widths or {}).get(name))
        if name in ("motion", "leader_rate"):
            return watched(self.leader, self.time(t), y.leader)
        if name == "places":
            return watched(self.moving_places, self.time(t))
        if name in ("f", "g"):
            return jax.vmap(watched)(*self._here(t, y))
        if name == "vehicle":
            applied = self.input(t, y)[0] if y.actuator is None else y.actuator
            return jax.vmap(watched, (0, 0, 0, None))(self.agents, y.vehicle, applied, self.time(t))
        more = [surface()] if name == "law_rate" else []
        return team.each_agent(self.controller, len(y.delta), watched, self.observe(t, y), y.law, *more)

    def readings(self, t: Array, y: State) -> ramps.Readings:
        """The switches of the state."""
        return {name: part.switched for name, part in self.watch(self.survey.switched, t, y).items()}


def vector_field(t: Any, y: State, loop: ClosedLoop) -> State:
    """The closed loop's rate, for `diffrax.ODETerm`, with the loop as `args`.

    Example:
        >>> import jax, neurocoord_jax as nc
        >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
        >>> loop, start = ClosedLoop.start(scenario.sample(jax.random.key(0)), nc.Consensus())
        >>> vector_field(0.0, start, loop).delta.shape
        (4, 2)
    """
    return loop.evaluate(t, y).rate
