import jax
import jax.numpy as jnp
import numpy as np
import pytest

import neurocoord_jax as nc

FAR = 5.3e6 + 0.1
STARTS = np.array([[0.1705], [0.0125], [0.3165]])


class Drifting(nc.Leader):
    start: jax.Array

    def motion(self, t, state):
        return nc.Motion(self.start + 0.1 * t * jnp.ones(1), 0.1 * jnp.ones(1), jnp.zeros(1))


class Lifted(nc.Waypoints):
    def motion(self, t, state=None):
        motion = super().motion(t, state)
        return motion._replace(position=motion.position + 1)


def leaders(start):
    return [
        nc.DynamicLeader(lambda position, t: 0.1 * jnp.ones(1), [start]),
        nc.PathLeader(lambda t: (start + 0.1 * t)[None]),
        Drifting(start),
    ]


def scenario(leader, start=0.0):
    graph, agents = nc.make_graph("path", 3), nc.Aerial(1.0)
    return nc.Scenario(graph=graph, leader=leader, agents=agents, dimension=1, position=start + STARTS, duration=30)


@pytest.mark.parametrize("leader", leaders(FAR))
def test_a_distant_leader_keeps_the_formation_in_float32(leader):
    instance = scenario(leader, FAR).sample(jax.random.key(0))
    start = instance.leader.motion(jnp.zeros(()), instance.leader.initial_state())
    np.testing.assert_allclose(instance.position - start.position[None], STARTS, atol=1e-7)
    np.testing.assert_allclose(np.float64(instance.origin) + np.float64(start.position), FAR, rtol=0, atol=1e-7)
    np.testing.assert_allclose(start.velocity, 0.1)


def test_a_distant_dynamic_leader_integrates_its_displacement():
    leader, origin = nc.DynamicLeader(lambda position, t: 1e-6 * position, [FAR]).recentred()
    moved = leader.initial_state() + 0.001
    np.testing.assert_allclose(origin + np.float64(leader.motion(0.0, moved).position), FAR + 0.001, rtol=0, atol=1e-7)
    np.testing.assert_allclose(leader.rate(0.0, moved), 5.3, rtol=1e-6)


@pytest.mark.parametrize("leader", [*leaders(500.0), nc.DynamicLeader(lambda x, t: -x, nc.Uniform(1e6, 2e6))])
def test_near_and_random_leaders_stay_as_they_are(leader):
    recentred, origin = leader.recentred()
    assert recentred is leader
    assert origin == 0
    assert not leader.built_in


def test_a_leader_can_be_made_while_tracing():
    def start(x):
        fixed, closed_over = nc.PathLeader(lambda t: (FAR + t)[None]), nc.PathLeader(lambda t: (x + t)[None])
        return fixed.recentred()[1], closed_over.recentred()[1]

    assert jax.jit(start)(FAR) == (5.3e6, 0)


def test_a_subclass_of_waypoints_keeps_its_own_motion():
    plain, lifted = (scenario(kind([0, 2], [[0], [4]])).template.leader.prepared() for kind in (nc.Waypoints, Lifted))
    assert (plain.built_in, lifted.built_in) == (True, False)
    assert (plain.motion(1.0, None).position, lifted.motion(1.0, None).position) == (2, 3)
    assert lifted.next_break(1.0) == 2
