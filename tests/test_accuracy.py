"""The promise at default settings: a right verdict and metrics within the accuracy, in any units."""

from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import KEY
from scipy.integrate import simpson
from scipy.linalg import expm

import neurocoord_jax as nc

RING = np.array([[2, 0, -1], [-1, 1, 0], [0, -1, 1]])
"""H of the edges 0→1→2→3→1."""


def linear_drift(position, velocity, t, stiffness, damping, force, frequency):
    return force * jnp.sin(frequency * t) - stiffness * position - damping * velocity


def unit_gain(position, velocity, t, **parameters):
    return 1.0


def team(matrix, position, velocity, duration, **parameters):
    parameters = {**dict.fromkeys(("stiffness", "damping", "force", "frequency"), 0.0), **parameters}
    return nc.Scenario(
        graph=nc.Graph.from_adjacency(np.diag(np.diag(matrix)) - matrix, matrix.sum(axis=1)),
        leader=nc.Waypoints([0], 0.0),
        agents=nc.FunctionPlant(linear_drift, unit_gain, **parameters),
        position=position,
        velocity=velocity,
        dimension=1,
        duration=duration,
        save_every=duration / 40,
    )


def ring(kd, duration=120, **parameters):
    position = parameters.pop("position", nc.Uniform(-1, 1))
    return nc.sweep(team(RING, position, 0.0, duration, **parameters), nc.PD(kp=1, kd=kd), 64, KEY)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.integers(0, 2**31), st.integers(-6, 6), st.integers(-2, 2))
def test_linear_teams_match_expm_at_any_scale_and_on_either_side_of_stability(seed, length, time):
    rng, length, time = np.random.default_rng(seed), 10.0**length, 10.0**time
    links = rng.uniform(0.2, 1, (3, 3)) * (1 - np.eye(3))
    matrix = np.diag(links.sum(axis=1) + rng.uniform(0.2, 1, 3)) - links
    kp, kd, stiffness = rng.uniform(0.5, 4) / time**2, rng.uniform(0.05, 1) / time, rng.uniform(0, 2) / time**2

    def system(damping):
        lower = [-stiffness * np.eye(3) - kp * matrix, -damping * np.eye(3) - kd * matrix]
        return np.block([[np.zeros((3, 3)), np.eye(3)], lower])

    # Damping of 2 r moves every oscillating mode's rate by -r.
    side = rng.choice([-1, 1])
    damping = 2 * (np.linalg.eigvals(system(0)).real.max() - side * rng.uniform(0.05, 0.25) / time)
    position, velocity = length * rng.normal(size=(3, 1)), length / time * rng.normal(size=(3, 1))
    scenario = team(matrix, position, velocity, 40 * time, stiffness=stiffness, damping=damping)
    run = nc.simulate(scenario.sample(KEY), nc.PD(kp=kp, kd=kd))

    times, step = np.linspace(0, 40 * time, 4001), expm(system(damping) * time / 100)
    states = [np.vstack([position, velocity])[:, 0]]
    for _ in times[1:]:
        states.append(step @ states[-1])
    e1, e1_rate = (part @ matrix.T for part in np.split(np.array(states), 2, axis=1))
    error, u = np.linalg.norm(e1, axis=1) + np.linalg.norm(e1_rate, axis=1), kp * e1 + kd * e1_rate
    assert run.status == nc.Status.ok
    assert run.growing == (np.linalg.eigvals(system(damping)).real.max() > 0)
    np.testing.assert_allclose(run.error, error[::100], rtol=0.02, atol=2e-4 * error.max())
    np.testing.assert_allclose(run.metrics.error_integral, simpson(error, x=times), rtol=0.01)
    np.testing.assert_allclose(run.metrics.control_energy, simpson((u**2).sum(axis=1), x=times), rtol=0.01)
    np.testing.assert_allclose(run.metrics.peak_input, abs(u).max(), rtol=0.01)


def in_units(metre, second, drag):
    """A sliding team with a moving leader, where a metre and a second are these many units."""
    speed, acceleration = metre / second, metre / second**2
    scenario = nc.Scenario(
        graph=nc.make_graph("path", 2),
        leader=nc.Waypoints(second * np.array([0, 7, 20]), metre * np.array([[0], [6], [1]])),
        agents=nc.FunctionPlant(quadratic_drift, unit_gain, drag=drag / metre, push=acceleration),
        position=metre * np.array([[2], [-3]]),
        velocity=4 * speed,
        dimension=1,
        duration=20 * second,
        save_every=0.5 * second,
    )
    law = nc.SlidingMode(k1=0.5 / second, k2=1 / second, switching=3 * acceleration)
    return nc.simulate(scenario.sample(KEY), law)


def quadratic_drift(position, velocity, t, drag, push):
    return push - drag * velocity * abs(velocity)


@pytest.mark.parametrize(("metre", "second"), [(1e3, 1), (1e-3, 1), (1, 1 / 3600), (1e-3, 1 / 3600), (1e3, 1e3)])
def test_a_change_of_units_changes_no_answer(metre, second):
    usual, other = in_units(1, 1, 0.1), in_units(metre, second, 0.1)
    assert usual.status == other.status == nc.Status.ok
    np.testing.assert_allclose(other.position / metre, usual.position, atol=2e-3)
    np.testing.assert_allclose(other.metrics.peak_input * second**2 / metre, usual.metrics.peak_input, rtol=2e-3)
    np.testing.assert_allclose(other.metrics.control_energy * second**3 / metre**2, usual.metrics.control_energy, 5e-3)
    np.testing.assert_allclose(other.steps, usual.steps, rtol=0.1)
    if second == 1:
        np.testing.assert_allclose(other.metrics.settling_time, usual.metrics.settling_time, rtol=2e-3)
    usual, other = in_units(1, 1, -2), in_units(metre, second, -2)
    assert usual.status == other.status == nc.Status.diverged
    np.testing.assert_allclose(other.end_time / second, usual.end_time, rtol=2e-3)


@pytest.mark.parametrize("duration", [60, 120])
def test_the_directed_ring_is_bounded_only_above_its_critical_gain(duration):
    """Yu, Chen and Cao, Automatica 46 (2010)."""
    for kd, bounded in ((0.2, False), (0.3, True)):
        rates = np.linalg.eigvals(np.block([[np.zeros((3, 3)), np.eye(3)], [-RING, -kd * RING]])).real
        summary = nc.summarise(ring(kd, duration))
        assert (rates.max() < 0) == bounded
        assert (summary["ok"], summary["growing"], summary["bounded_share"]) == (64, 64 * (not bounded), bounded)


def test_a_team_that_starts_in_formation_and_settles_into_a_forced_oscillation_is_bounded():
    assert ring(0.6, position=0.0, force=nc.Uniform(0.5, 2), frequency=nc.Uniform(0.3, 2)).bounded.all()


def test_a_response_that_is_still_rising_at_the_end_is_growing_only_if_it_goes_on():
    """The slow force peaks soon after the end, and the other is a ramp for hours."""
    slow, ramp = (ring(0.6, 60, position=0.0, force=1.0, frequency=frequency) for frequency in (0.02, 1e-4))
    assert slow.bounded.all() and ramp.growing.all()
    assert (slow.end_time == 60).all() and (ramp.end_time == 60).all()
    # Nearly at rest, H δ is the force, sin(1e-4 t) on each follower.
    np.testing.assert_allclose(ramp.metrics.final_error, 3**0.5 * 61e-4, rtol=0.02)


def test_each_follower_of_a_string_swings_further_than_the_last_and_is_bounded():
    frequency, kd = 0.94815, 0.5
    scenario = nc.Scenario(
        graph=nc.Graph.from_edges([[0, 1], [1, 2], [2, 3]], directed=True),
        leader=nc.PathLeader(lambda t: jnp.sin(frequency * t)[None]),
        agents=nc.FunctionPlant(lambda x, v, t: 0 * x, unit_gain),
        position=0.0,
        velocity=frequency,
        dimension=1,
        duration=120,
        save_every=0.05,
    )
    run, s = nc.simulate(scenario.sample(KEY), nc.PD(kp=1, kd=kd)), 1j * frequency
    assert run.status == nc.Status.ok and not run.growing
    gain = abs((kd * s + 1) / (s**2 + kd * s + 1))
    np.testing.assert_allclose(abs(run.position[-400:, :, 0]).max(axis=0), gain ** np.arange(1, 4), rtol=0.01)


@pytest.mark.slow
def test_a_team_whose_law_cancels_everything_stays_in_formation_in_few_steps():
    scenario = nc.load_scenario("stabilization", {"agents.velocity": 0, "leader.start_velocity": 0})
    instance = scenario.sample(KEY)
    start = instance.leader.points[:1] + instance.formations[0].places
    run = nc.simulate(nc.Instance(**{**vars(instance), "position": start}), nc.Expert())
    assert run.status == nc.Status.ok and not run.growing and run.steps < 2000
    assert run.error.max() < 1e-4 and run.metrics.settling_time == 0


def test_a_tighter_accuracy_is_met():
    loose = team(RING, np.array([[1.0], [0], [0]]), 0.0, 20)
    run = nc.simulate(loose.replace(solver=nc.SolverSettings(accuracy=1e-5)).sample(KEY), nc.PD(kp=1, kd=0.6))
    end = expm(20 * np.block([[np.zeros((3, 3)), np.eye(3)], [-RING, -0.6 * RING]]))[:, 0]
    assert run.discrepancy <= 1e-5
    np.testing.assert_allclose(run.metrics.final_error, sum(np.linalg.norm(RING @ x) for x in np.split(end, 2)), 1e-5)


def test_a_stock_solver_solves_a_users_system_under_diffeqsolve():
    instance = team(RING, np.array([[1.0], [0], [0]]), 0.0, 5).sample(KEY)
    loop, start = nc.ClosedLoop.start(instance, jax.tree.map(jnp.asarray, nc.PD(kp=1, kd=0.6)))
    control = diffrax.PIDController(rtol=1e-6, atol=1e-6)
    term = diffrax.ODETerm(nc.vector_field)
    end = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 5.0, 0.01, start, loop, stepsize_controller=control).ys
    truth = expm(5 * np.block([[np.zeros((3, 3)), np.eye(3)], [-RING, -0.6 * RING]]))[:3, 0]
    np.testing.assert_allclose(end.delta[0, :, 0], truth, atol=1e-4)


@pytest.mark.slow
def test_the_funnel_law_keeps_random_formations_inside_its_funnel():
    result = nc.sweep(nc.load_scenario("random-formations"), nc.Funnel(), 64, KEY)
    assert result.counts["ok"] == 64
    # Inside the last funnel, each follower's ‖e2‖ is under 0.5, and so its ‖e1‖ is at most 5 and ‖ė1‖ at most 1.
    assert (result.metrics.final_error < 6 * 5**0.5).all()


class Relay(nc.Controller):
    strength: jax.Array = nc.gain(1.0)

    def command(self, seen, state):
        return nc.Command(switching=self.strength)


def test_the_peak_input_does_not_overshoot_where_sliding_starts():
    """The second follower slides along with the first, which brakes to rest. Its input then jumps from 5 to 10."""

    def drift(position, velocity, t, mass, push):
        return jnp.full(1, push / mass)

    def gain(position, velocity, t, mass, push):
        return 1 / mass

    scenario = nc.Scenario(
        graph=nc.make_graph("path", 2),
        leader=nc.Waypoints([0], 0.0),
        agents=nc.FunctionPlant(drift, gain, mass=[0.2, 1.0], push=[0.0, -10.0]),
        velocity=nc.Uniform(0.5, 5, per="team"),
        position=0.0,
        dimension=1,
        duration=10,
    )
    result = nc.sweep(scenario, Relay(jnp.array([1.0, 30.0])), 256, jax.random.key(0))
    np.testing.assert_allclose(result.metrics.peak_input, 10, rtol=0.01)


@pytest.mark.slow
def test_a_run_that_turns_back_at_the_last_moment_is_bounded():
    """Every solve with a tolerance above 3e-4 sees an escape, at times within 0.3% of each other."""
    law = nc.Adaptive(network=nc.load_network(Path(__file__).parent / "data" / "close-call.npz"))
    run = nc.simulate(nc.load_scenario("random-formations").sample(jax.random.key(7), 6162), law)
    assert run.status == nc.Status.ok
    np.testing.assert_allclose(run.metrics.error_integral, 759, rtol=0.01)
