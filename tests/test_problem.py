import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import KEY, as_numpy
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.sparse import csgraph

import neurocoord_jax as nc

seeds = st.integers(0, 2**31)


def test_laplacian_and_pinning():
    graph = nc.Graph.from_edges([[0, 1], [1, 2], [3, 2]])
    np.testing.assert_array_equal(graph.laplacian, [[1, -1, 0], [-1, 2, -1], [0, -1, 1]])
    np.testing.assert_array_equal(graph.matrix, [[2, -1, 0], [-1, 2, -1], [0, -1, 1]])


def test_random_graphs_are_uniform_over_those_that_meet_assumption_2():
    graphs = jax.vmap(nc.RandomGraph(3).draw)(jax.random.split(KEY, 5600))
    drawn = np.concatenate([np.asarray(graphs.adjacency)[:, [0, 0, 1], [1, 2, 2]], graphs.pinning], axis=1)
    kinds, counts = np.unique(drawn, axis=0, return_counts=True)
    allowed = [bits for bits in itertools.product([0, 1], repeat=6) if sum(bits[:3]) >= 2 and any(bits[3:])]
    np.testing.assert_array_equal(kinds, allowed)
    assert stats.chisquare(counts).pvalue > 1e-3


def test_the_random_preset_draws_what_the_paper_says():
    batch = as_numpy(nc.load_scenario("random-formations").sample(KEY, np.arange(500)))
    assert all(csgraph.connected_components(links)[0] == 1 for links in batch.graph.adjacency)
    assert batch.graph.pinning.any(axis=1).all()
    assert stats.kstest(batch.agents.mass.ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(batch.position[..., 0].ravel(), "uniform", (-10, 20)).pvalue > 1e-3
    assert stats.kstest(batch.leader.points[..., 2].ravel(), "uniform", (1, 19)).pvalue > 1e-3
    assert np.ptp(batch.position, axis=2).max() == 0
    assert np.ptp(batch.agents.phase, axis=2).min() > 0
    assert abs(np.corrcoef(batch.agents.phase.ravel(), batch.agents.amplitude.ravel())[0, 1]) < 0.05


def test_an_instance_depends_only_on_the_seed_and_its_number():
    scenario = nc.load_scenario("random-formations")
    alone = scenario.sample(KEY, 7)
    in_batch = jax.tree.map(lambda x: x[1], scenario.sample(KEY, np.array([99, 7, 3])))
    jax.tree.map(np.testing.assert_array_equal, alone, in_batch)
    with jax.enable_x64(True):
        precise = as_numpy(scenario.sample(KEY, 7))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), alone, precise)
    other = nc.load_scenario("random-formations", {"agents.mass": 1}).sample(KEY, 7)
    np.testing.assert_array_equal(other.agents.phase, alone.agents.phase)
    assert not np.allclose(scenario.sample(jax.random.key(1), 7).position, alone.position)


def test_uniform_never_reaches_its_bounds():
    values = nc.Uniform(1.0, 1.000001, shape=(10_000,)).draw(KEY)
    assert np.float32(1.0) < values.min() and values.max() < np.float32(1.000001)


@given(seeds)
def test_offsets_give_the_places_of_5_and_the_error_of_3(seed):
    rng = np.random.default_rng(seed)
    edges = [(int(rng.integers(j)), j) for j in range(1, 6)]
    edges = [edge[:: rng.choice([1, -1])] for edge in {*edges, (1, 5), (0, 4)}]
    nodes = np.vstack([np.zeros(2), rng.normal(size=(5, 2))])
    offsets = {(i, j): nodes[j] - nodes[i] for i, j in edges}
    places = nc.Formation.from_offsets(offsets, 5).places
    np.testing.assert_allclose(places, nodes[1:], atol=1e-12)

    x, by_definition = rng.normal(size=(6, 2)), np.zeros((6, 2))
    for (i, j), offset in offsets.items():
        by_definition[i] += x[i] - x[j] + offset
        by_definition[j] += x[j] - x[i] - offset
    e1 = nc.Graph.from_edges(edges).local_error(nc.disagreement(x[1:], x[0], places))
    np.testing.assert_allclose(e1, by_definition[1:], atol=1e-5)


@pytest.mark.parametrize("knots", [2, 3, 6, 80])
def test_waypoints_follow_scipys_spline(knots, float64):
    rng = np.random.default_rng(knots)
    times, points = np.cumsum(rng.uniform(0.5, 2, knots)), rng.normal(size=(knots, 2))
    first, last = rng.normal(size=(2, 2))
    truth = CubicSpline(times, points, bc_type=((1, first), (1, last)))
    at = np.linspace(times[0], times[-1], 57)
    motion = jax.jit(jax.vmap(nc.Waypoints(times, points, first, last).motion))(at)
    for order, values in enumerate(motion):
        np.testing.assert_allclose(values, truth(at, order), atol=1e-9)


def test_a_stopping_leader_rests_at_each_point_and_after_the_last():
    leader = nc.Waypoints([0, 2, 4], [[0.0], [2.0], [6.0]], stop=True)
    position, velocity, _ = jax.vmap(leader.motion)(jnp.array([1.0, 2, 3, 9]))
    np.testing.assert_allclose(position[:, 0], [1, 2, 4, 6])
    np.testing.assert_allclose(velocity[:, 0], [1.5, 0, 3, 0])


def test_the_aerial_plant_in_two_dimensions():
    plant = nc.Aerial(0.5, [1, 2], [1, 2], [0, 1], [[1, 2, 3], [4, 5, 6]])
    f = jax.tree.map(jnp.asarray, plant).f(jnp.zeros(2), jnp.array([2.0, 3.0]), 0.5)
    np.testing.assert_allclose(f, [2 * (np.sin(0.5) + 4 + 18 + 18), 2 * (1 + 2 * np.sin(2) + 16 + 45 + 36)], rtol=1e-6)
