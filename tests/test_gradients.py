import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import KEY, case

import neurocoord_jax as nc
from neurocoord_jax.learning.gradients import BY_LOG_GAINS, descent_plan, each_gradient


def loss(instance, controller):
    result = nc.simulate(instance, controller)
    return result.metrics.error_integral + 0.1 * result.metrics.control_energy + jnp.sum(result.position[-1] ** 2) / 100


def parts_of(instance, controller, **others):
    """The numbers to differentiate by, and a function that puts changed ones back."""
    route = "points" if isinstance(instance.leader, nc.Waypoints) else "start"
    parts = {
        "gains": {
            name: jnp.asarray(controller.gains[name]) for name, tuned in controller.gain_fields().items() if tuned
        },
        "agents": instance.agents,
        "position": instance.position,
        "places": instance.formations[0].places,
        "leader": getattr(instance.leader, route),
        **others,
    }

    def rebuilt(parts):
        changes = {name: parts[name] for name in ("agents", "position", "velocity") if name in parts}
        changes["leader"] = dataclasses.replace(instance.leader, **{route: parts["leader"]})
        law = controller.with_gains(parts["gains"])
        if "weights" in parts:
            variables = {**controller.network.variables, "params": parts["weights"]}
            law = law.replace(network=dataclasses.replace(controller.network, variables=variables))
        return dataclasses.replace(instance, formations=(nc.Formation(parts["places"]),), **changes), law

    return parts, lambda parts: loss(*rebuilt(parts))


def assert_matches_central_differences(parts, function, forward=False):
    gradient, value = jax.jit(jax.grad(function))(parts), jax.jit(function)
    tangent_of = jax.jit(lambda direction: jax.jvp(function, (parts,), (direction,))[1])
    rng = np.random.default_rng(0)
    for name in parts:
        errors = []
        for _ in range(3):
            direction = jax.tree.map(jnp.zeros_like, parts)
            # Mostly uphill: along a direction with almost no slope, a difference is all rounding.
            direction[name] = jax.tree.map(lambda x: jnp.sign(x) + rng.normal(size=x.shape), gradient[name])
            up, down = (value(jax.tree.map(lambda x, d, h=h: x + h * d, parts, direction)) for h in (1e-7, -1e-7))
            slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, direction)))
            errors.append(abs(slope / ((up - down) / 2e-7) - 1))
            if forward:
                np.testing.assert_allclose(tangent_of(direction), slope, rtol=1e-7)
        assert max(errors) < 1e-5, name


@pytest.mark.slow
def test_both_modes_match_central_differences_while_sliding(network, float64):
    scenario = case("stiff-gains", duration=4, solver__dt=0.002, solver__max_steps=2100)
    instance = scenario.sample(KEY)
    controller = nc.Adaptive(k2=5, mu1=2, mu2=5, network=jax.tree.map(lambda x: x.astype(float), network))
    result = nc.simulate(instance, controller)
    assert np.mean(np.linalg.norm(result.e1_rate + 0.1 * result.e1, axis=2) < 1e-9) > 0.25
    parts = parts_of(instance, controller, velocity=instance.velocity, weights=controller.network.variables["params"])
    assert_matches_central_differences(*parts, forward=True)


@pytest.mark.slow
def test_the_kernel_loop_with_the_smooth_estimator(float64):
    settings = {"kernel.smooth": True, "duration": 2, "solver.dt": 0.005, "solver.max_steps": 500}
    scenario = nc.load_scenario("kernel-consensus", settings)
    assert_matches_central_differences(*parts_of(scenario.sample(KEY), scenario.controller), forward=True)


def two_arms(sparse, solver):
    scenario = nc.Scenario(
        graph=nc.make_graph("path", 2, sparse=sparse),
        leader=nc.Waypoints([0, 2], [[0, 0], [1, 0.5]]),
        agents=nc.TwoLinkArm(gravity=1),
        position=[[0.3, 0.5], [-0.2, 0.1]],
        duration=2,
        solver=solver,
    )
    return scenario.sample(KEY)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.slow
def test_a_matrix_gain_on_dense_and_sparse_graphs(sparse, float64):
    instance = two_arms(sparse, nc.SolverSettings(nc.ImplicitFeedback(3, 1e-11), dt=0.01, max_steps=220))

    def function(gains):
        return loss(instance, nc.Adaptive(*gains))

    gains, direction = jnp.array([1.0, 3, 2, 20]), jnp.array([0.5, -1, 1, 3])
    up, down = (function(gains + h * direction) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(jax.jit(jax.grad(function))(gains) @ direction, (up - down) / 2e-6, rtol=1e-4)


@pytest.mark.slow
def test_derivatives_across_the_jump_into_sliding(float64):
    instance = two_arms(False, nc.SolverSettings(rtol=1e-6, atol=1e-8, max_steps=8000))

    def metrics(log_gains):
        found = nc.simulate(instance, nc.Adaptive(*jnp.exp(log_gains))).metrics
        return jnp.stack([found.control_energy, found.error_integral, found.peak_input])

    jacobian = jax.jit(jax.jacfwd(metrics))
    for point in np.log([1, 3, 2, 20]) + 0.3 * np.random.default_rng(0).normal(size=(6, 4)):
        # Wide differences, which see the jump move over many steps.
        exact = np.transpose([(metrics(point + d) - metrics(point - d)) / 0.02 for d in 0.01 * np.eye(4)])
        errors = np.linalg.norm(jacobian(point) - exact, axis=1) / np.linalg.norm(exact, axis=1)
        np.testing.assert_array_less(errors, [0.002, 0.002, 0.03])


@pytest.mark.slow
def test_gradients_by_a_sliding_laws_gains_at_default_settings():
    def metrics(log_gains, instance):
        found = nc.simulate(instance, nc.Adaptive(*jnp.exp(log_gains))).metrics
        return jnp.stack([found.error_integral, found.control_energy, found.peak_input])

    points = np.log([1, 3, 2, 20]) + 0.3 * np.random.default_rng(0).normal(size=(6, 4))
    jacobian = jax.jit(jax.jacfwd(metrics))
    found = [jacobian(jnp.asarray(point, float), two_arms(False, nc.SolverSettings())) for point in points]
    with jax.enable_x64(True):
        tight = two_arms(False, nc.SolverSettings(rtol=1e-8, atol=1e-10))
        # Wide differences, which see the jump into sliding move over many steps.
        rises = [[metrics(x + d, tight) - metrics(x - d, tight) for d in 0.01 * np.eye(4)] for x in points]
    exact = np.swapaxes(rises, 1, 2) / 0.02
    errors = np.linalg.norm(np.array(found) - exact, axis=2) / np.linalg.norm(exact, axis=2)
    # The peak input is at that jump, so its derivative converges last.
    np.testing.assert_array_less(errors.max(axis=0), [0.002, 0.005, 0.06])


@pytest.mark.slow
def test_gradients_are_finite_in_formation_and_beside_an_escape():
    instances = [case(name).sample(KEY) for name in ("starts-in-formation", "escape", "paper-gains")]
    batch = jax.tree.map(lambda *x: jnp.stack(x), *instances)

    def function(batch, controller):
        runs = jax.vmap(nc.simulate, (0, None))(batch, controller)
        losses = runs.metrics.error_integral + runs.metrics.control_energy + runs.metrics.peak_input
        return jnp.sum(jnp.where(runs.status == nc.Status.ok, losses, 0)), runs.status

    gradient, status = jax.grad(function, (0, 1), has_aux=True)(batch, nc.Adaptive())
    np.testing.assert_array_equal(status, [0, 1, 0])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert gradient[1].mu2 != 0 and np.all(gradient[0].agents.mass[::2] != 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "newton_steps", "worst"),
    [
        pytest.param("kernel", 12, 1e-5, marks=pytest.mark.kernel),
        pytest.param("kernel", 1, 0.02, marks=pytest.mark.kernel),
        ("xla", 1, 0.02),
    ],
)
def test_tunings_batched_gradient_matches_central_differences(backend, newton_steps, worst, float64, monkeypatch):
    """A stage is differentiated as if it had converged. With a fixed step, nothing rejects one that has not."""
    monkeypatch.setenv("NEUROCOORD_BACKEND", backend)
    solver = nc.SolverSettings(nc.ImplicitFeedback(newton_steps), dt=1e-3, max_steps=1100)
    scenario = nc.load_scenario("random-formations", {"duration": 1}).replace(solver=solver)
    plan, instances = descent_plan(scenario, nc.GrowthAware()), scenario.sample(KEY, np.arange(8))

    def both(log_k2):
        (losses, _), gradients = each_gradient(
            BY_LOG_GAINS, plan, {"k2": jnp.full(8, log_k2)}, instances, nc.Objective()
        )
        return losses, gradients["k2"]

    differences = (both(1 + 1e-6)[0] - both(1 - 1e-6)[0]) / 2e-6
    errors = abs(both(1.0)[1] / differences - 1)
    assert np.median(errors) < 1e-4 and errors.max() < worst


@pytest.mark.slow
def test_second_derivatives_are_refused():
    instance = case("one-follower").sample(KEY)
    with pytest.raises(nc.InputError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(lambda k2: loss(instance, nc.Adaptive(k2=k2))), 1.0)
