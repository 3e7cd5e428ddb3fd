"""Plain `jax.vmap` of the step: slow, and the standard to which the other back ends are held."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from neurocoord_jax.compiling import quick_jit
from neurocoord_jax.engine.backends.contract import Differentiated
from neurocoord_jax.engine.backends.placement import host
from neurocoord_jax.engine.checking import begin
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import RUNNING, Progress
from neurocoord_jax.engine.rollout import finish, review_all
from neurocoord_jax.engine.stepping import advance
from neurocoord_jax.problem.scenario import Instance
from neurocoord_jax.system.metrics import Status

CHECKED_RUNS = 16
_MOST = 0.75


@quick_jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, None))
def progress_after(plan: Plan, instance: Instance, gains: dict[str, Array], passes: int) -> Progress:
    """Where each of a leading axis of runs stands after this many passes, or at its end."""
    constants, start = begin(plan, instance, gains)
    return jax.lax.while_loop(
        lambda state: (state[0].status == RUNNING) & (state[1] < passes),
        lambda state: (review_all(plan, constants, advance(plan, constants, state[0])[0]), state[1] + 1),
        (start, jnp.int32(0)),
    )[0]


@functools.partial(quick_jit, static_argnames="what")
def losses_and_gradients(what: Differentiated, plan: Plan, varied: Any, others: Any, objective: Any) -> tuple:
    """`(losses, reports), gradients` for a leading axis of runs."""

    def loss(varied: Any, others: Any) -> tuple:
        return what.loss(plan, finish(plan, *what.begin(plan, varied, others)), objective)

    return jax.vmap(jax.value_and_grad(loss, has_aux=True))(varied, others)


def on_the_cpu(function: Callable, *arguments: Any) -> Future:
    """Start a check of a GPU's results. The CPU, if JAX has it, compiles sooner and shares no fault with the GPU."""
    arguments, x64, device = jax.device_get(arguments), jnp.result_type(float) == np.float64, host()

    def compute() -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.device_get(function(*arguments))

    thread = ThreadPoolExecutor(1)
    future = thread.submit(compute)
    thread.shutdown(wait=False)
    return future


def gradients_agree(found: Any, expected: Any) -> bool:
    """Whether most of a leading axis of runs have nearly the same gradient."""
    a, b = (np.hstack([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(tree)]) for tree in (found, expected))
    with np.errstate(invalid="ignore"):
        close = np.max(abs(a - b), axis=1) <= 0.05 * np.max(abs(b), axis=1)
    return bool(np.mean(close | ~np.isfinite(b).all(axis=1)) >= _MOST)


def agrees(found: Progress, expected: Progress) -> bool:
    """Whether two back ends brought the same runs to the same place, in the same number of passes.

    Rounding changes which steps are accepted, so a run under way may be a little ahead, and one that nearly escapes
    may end otherwise. A fault in a back end shows in most runs.
    """
    allowed = np.where(expected.status == RUNNING, 0.1, 0.02)
    same = (found.status == expected.status) & np.isclose(found.at.t, expected.at.t, rtol=allowed, atol=0)
    ours, theirs = (p.at.tallies["error_integral"].value for p in (found, expected))
    escaped = expected.status == Status.diverged
    return bool(np.mean(same & (escaped | np.isclose(ours, theirs, rtol=allowed, atol=0))) >= _MOST)
