"""An instance as a function of a point in the unit cube, and the names of the numbers that are drawn."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from neurocoord_jax.compiling import quick_filter_jit
from neurocoord_jax.problem.drawn import KEY_WORDS, TAIL, Distribution, Random, is_random
from neurocoord_jax.problem.graphs import DenseGraph
from neurocoord_jax.problem.scenario import Instance, Scenario, placed
from neurocoord_jax.problem.values import stream_name

NOISE = "noise"
"""The key of an instance's `seed`, which decides what is random while it runs."""
_KEYS = {"position": "agents.position", "velocity": "agents.velocity", "link_range": "graph.range", "seed": NOISE}
_CONTAINERS = ("values", "parameters")
"""Dictionaries whose entries a scenario's file gives directly in the table."""


class Part(NamedTuple):
    """A random part of a scenario."""

    key: str
    """As in the scenario's file: `agents.mass`, or `formation.2.places`."""
    random: Random
    stream: str
    """Parts of one stream are drawn together."""
    leaf: int
    """Its place among the template's leaves."""


def _key(template: Instance, path: tuple) -> str:
    words: list[str] = []
    node: Any = template
    if template.containment is not None and path[0].name == "leader":
        words, node, path = ["leader", "1"], template.leader, path[1:]
    elif template.containment is not None and path[0].name == "containment":
        words, node, path = ["leader", str(path[2].idx + 2)], template.containment.others[path[2].idx], path[3:]
    for step in path:
        if isinstance(step, jax.tree_util.SequenceKey):
            words[-1] = words[-1].removesuffix("s")
            words += [str(step.idx + 1)] if len(node) > 1 else []
            node = node[step.idx]
        elif isinstance(step, jax.tree_util.DictKey):
            words, node = [*words, str(step.key)], node[step.key]
        else:
            node = getattr(node, step.name)
            words += [] if step.name in _CONTAINERS and isinstance(node, dict) else [step.name]
    key = ".".join(words[1:] if words[:2] == ["safety", "obstacle"] else words)
    return _KEYS.get(key, key)


def random_parts(template: Instance) -> list[Part]:
    """Everything that is drawn anew for each instance."""
    leaves = jax.tree.leaves_with_path(template, is_leaf=is_random)
    return [
        Part(_key(template, path), part, stream_name(path, part), k)
        for k, (path, part) in enumerate(leaves)
        if is_random(part)
    ]


def count_parameters(template: Instance) -> int:
    """About how many numbers of an instance are drawn."""
    return sum(math.prod(getattr(part.random, "shape", ())) for part in random_parts(template))


def _spans(parts: list[Part]) -> dict[str, slice]:
    """The coordinates of each stream."""
    spans: dict[str, slice] = {}
    start = 0
    for part in parts:
        if part.stream not in spans:
            spans[part.stream] = slice(start, start + part.random.coordinates)
            start += part.random.coordinates
    return spans


@quick_filter_jit
def _instances_at(template: Instance, relative_start: bool | None, points: Float[Array, "runs size"]) -> Instance:
    parts = random_parts(template)
    spans = _spans(parts)

    def one(point: Array) -> Instance:
        leaves, structure = jax.tree.flatten(template, is_leaf=is_random)
        for part in parts:
            leaves[part.leaf] = part.random.at(point[spans[part.stream]])
        drawn = jax.tree.map(lambda x: jnp.asarray(x, float), jax.tree.unflatten(structure, leaves))
        return drawn if relative_start is None else placed(drawn, relative_start)

    return jax.vmap(one)(jnp.clip(points, TAIL, 1 - TAIL))


def _entry_name(key: str, index: tuple[int, ...]) -> str:
    return ".".join([key, *(str(k + 1) for k in index)])


def _entries(part: Part) -> Iterator[tuple[str, np.ndarray]]:
    """The name of each single draw of a part, and its coordinates among the part's own."""
    places = np.arange(part.random.coordinates)
    if not isinstance(part.random, Distribution) or part.key == NOISE:
        yield part.key, places
        return
    places = places.reshape(part.random.drawn_shape)
    # An axis beyond the value's own holds the scores of one correlated vector.
    shape = places.shape[: len(part.random.shape)]
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    for index in np.ndindex(shape):
        yield _entry_name(part.key, index), places[index].ravel()


class Cube:
    """The unit cube of a scenario: a uniform point in it gives an instance with the scenario's distribution.

    Attributes:
        size: The number of coordinates.
        keys: The coordinates of each drawn key. Keys that are drawn together stand as one, `a + b`.
        chaotic: Which coordinates seed a generator, so that nearby points have nothing in common.
    """

    def __init__(self, template: Instance, relative_start: bool) -> None:
        self.template, self.relative_start = template, relative_start
        parts = random_parts(self.template)
        spans = _spans(parts)
        self.size = max(span.stop for span in spans.values())
        self.chaotic = np.zeros(self.size, bool)
        self.keys: dict[str, np.ndarray] = {}
        self._members: dict[str, list[Part]] = {}
        for stream, span in spans.items():
            members, own = [part for part in parts if part.stream == stream], np.arange(self.size)[span]
            key = " + ".join(part.key for part in members)
            self.keys[key], self._members[key] = own, members
            if key == NOISE or not isinstance(members[0].random, Distribution):
                self.chaotic[own[:KEY_WORDS]] = True

    @functools.cached_property
    def singles(self) -> dict[str, dict[str, np.ndarray]]:
        """For each of the `keys`, the coordinates of each single draw, such as `agents.mass.3`."""
        singles: dict[str, dict[str, np.ndarray]] = {key: {} for key in self.keys}
        for key, members in self._members.items():
            for together in zip(*map(_entries, members), strict=False):
                names, places = zip(*together, strict=True)
                singles[key][" + ".join(names)] = self.keys[key][places[0]]
        return singles

    def draw(self, points: Float[np.ndarray, "runs size"]) -> Instance:
        """As `Scenario.draw`, for these points."""
        return self._evaluated(points, relative_start=None)

    def sample(self, points: Float[np.ndarray, "runs size"]) -> Instance:
        """As `Scenario.sample`, for these points."""
        return self._evaluated(points, self.relative_start)

    def _evaluated(self, points: np.ndarray, relative_start: bool | None) -> Instance:
        # Float32 cannot tell 1 - 1e-8 from 1, so only the result is rounded to it.
        precision = jnp.result_type(float)
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            instances = _instances_at(self.template, relative_start, jnp.asarray(points, float))
        return jax.tree.map(lambda x: np.asarray(x, precision), instances)


def _origins(scenario: Scenario) -> dict[str, Any]:
    """From where an instance measures the keys that are positions."""
    origin, containment = scenario.template.origin, scenario.template.containment
    origins = {"leader.points": origin, "agents.position": 0 if scenario.relative_start else origin}
    if containment is not None:
        origins |= {f"leader.{k}.points": origin + offset for k, offset in enumerate([0, *containment.origins], 1)}
    return origins


def drawn_values(scenario: Scenario, drawn: Instance) -> dict[str, Any]:
    """The value of each random key in `scenario.draw(...)`, or in a batch, as the scenario would state it."""
    structure: Any = jax.tree.structure(scenario.template, is_leaf=is_random)
    leaves = structure.flatten_up_to(jax.device_get(drawn))
    found = {part.key: leaves[part.leaf] for part in random_parts(scenario.template) if part.key != NOISE}
    for key, origin in _origins(scenario).items():
        if key in found and np.any(origin):
            found[key] = found[key] + np.asarray(origin, np.float64)
    return found


def parameter_columns(scenario: Scenario, drawn: Instance) -> dict[str, np.ndarray]:
    """Each drawn number of a batch, such as `agents.mass.3`. A random graph gives its counts of links and pins."""
    columns = {}
    for key, value in drawn_values(scenario, drawn).items():
        if isinstance(value, DenseGraph):
            columns[f"{key}.links"] = np.asarray(value.adjacency).sum(axis=(1, 2)) / 2
            columns[f"{key}.pins"] = np.asarray(value.pinning).sum(axis=1)
        elif isinstance(value, np.ndarray):
            columns |= {_entry_name(key, index): value[:, *index] for index in np.ndindex(value.shape[1:])}
    return columns
