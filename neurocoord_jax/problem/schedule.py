"""A scenario's graphs in their final form: checked, in one layout, and with the links that its task gives them."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem import tasks, values
from neurocoord_jax.problem.events import GraphSwitch
from neurocoord_jax.problem.generators import RandomGraph
from neurocoord_jax.problem.graphs import Graph, Links, SparseGraph


class Graphs(NamedTuple):
    first: Any
    switches: tuple[GraphSwitch, ...] = ()
    camps: np.ndarray | None = None
    """Without a leader: see `tasks.camps`."""
    present: np.ndarray | None = None
    """If followers join or leave, who is present under each graph."""


def check_starts(name: str, starts: list[Any]) -> None:
    if values.is_traced(starts):
        return
    values.check(name, np.array(starts))
    if not starts or starts[0] != 0 or any(a >= b for a, b in itertools.pairwise(starts)):
        raise InputError(f"{name} must begin at 0 and increase, got {np.array(starts).tolist()}")


def _random(graph: RandomGraph, changes: bool, leader: Any) -> Graphs:
    if changes:
        raise InputError("a random graph cannot switch, nor lose followers: give each graph of the schedule")
    if isinstance(leader, tasks.Leaders):
        raise InputError("several leaders need a given graph, not a random one")
    graph.validate()
    return Graphs(graph, camps=np.ones(graph.followers) if leader is None else None)


def _with_presence(links: list[Any], starts: list[Any], presence: Sequence[tasks.Presence]) -> tuple:
    """The schedule of links with one more entry for each time that the team changes, and who is present in each."""
    changes, present = tasks.attendance(presence, links[0].shape[0])
    times = sorted({*map(float, starts), *changes})
    present = present[[bisect.bisect(changes, time) - 1 for time in times]]
    among = []
    for time, here in zip(times, present.astype(float), strict=True):
        rows, columns = scipy.sparse.diags_array(here), scipy.sparse.diags_array(np.append(1, here))
        among.append((rows @ links[bisect.bisect(starts, time) - 1] @ columns).tocsr())
    return among, times, present.astype(float)


def final_graphs(
    graph: Any, switches: Sequence[GraphSwitch], leader: Any, presence: Sequence[tasks.Presence]
) -> Graphs:
    """Together, the graphs must let word from the leader, or else from some follower, reach everyone."""
    for each in (graph, *(switch.graph for switch in switches)):
        if isinstance(each, RandomGraph):
            return _random(each, bool(switches or presence), leader)
    several = isinstance(leader, tasks.Leaders)
    if not (switches or presence or several or leader is None):
        graph.validate()
        return Graphs(graph)
    if several and (switches or presence):
        raise InputError("several leaders need one fixed graph, since it decides the followers' places")

    starts, present = [0.0, *(switch.start for switch in switches)], None
    check_starts("graph.start", starts)
    links = [each.to_links() for each in (graph, *(switch.graph for switch in switches))]
    if len({each.shape for each in links}) > 1:
        raise InputError("all graphs of a schedule must have the same number of followers")
    if leader is None or several:
        links = [tasks.without_pins(each) for each in links]
    if several:
        pins = scipy.sparse.csr_array(leader.pins(graph.followers).sum(axis=1, keepdims=True))
        links = [scipy.sparse.hstack([pins, links[0][:, 1:]], "csr")]
    if presence:
        links, starts, present = _with_presence(links, starts, presence)
    if len(links) > 1 and any(each.min() < 0 for each in links):
        raise InputError("a graph with negative weights cannot switch")

    union, sparse = sum(links[1:], links[0]), isinstance(graph, SparseGraph)
    if leader is None:
        tasks.check_has_root(union)
    else:
        Graph.from_links(union, sparse).validate()
    first, *others = (SparseGraph.over(Links(union), x) if sparse else Graph.from_links(x, False) for x in links)
    later = tuple(GraphSwitch(each, start) for each, start in zip(others, starts[1:], strict=True))
    return Graphs(first, later, tasks.camps(union) if leader is None else None, present)
