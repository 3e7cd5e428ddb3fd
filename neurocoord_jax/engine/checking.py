"""The solver's check of itself: each run is solved again and again, tighter, until two solves agree.

A step's error estimate does not bound the error of a whole run, which may be lightly damped or close to an escape. Two
solves do measure it. A run restarts in its own lane, so only the runs that need it pay for a third or a fourth solve.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from neurocoord_jax.engine.limits import TIGHTENING
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import (
    RUNNING,
    Check,
    Progress,
    at_start,
    is_followed,
    is_growing,
    is_rough,
    metrics_so_far,
)
from neurocoord_jax.problem.arrays import norm
from neurocoord_jax.problem.instance import Instance
from neurocoord_jax.system.constants import RunConstants
from neurocoord_jax.system.growth import Trend
from neurocoord_jax.system.metrics import Status
from neurocoord_jax.system.monitors import SMALL, NaturalSizes

_CONVERGENCE = 1.5
"""The gap between the first two solves is taken as this many times the error of the tighter one. In theory it is 3.6
times. A run that needs more solves is sensitive and converges less regularly, so there the whole gap counts."""
_ESCAPE_SHARE = 0.4
"""An escape is held more tightly, since a small change may turn it into a close call."""
_STATE_SHARE = 0.3
"""The final state is held more tightly. It shows a drift in phase, which counts for more in the troughs of a curve."""
_FOLLOWED_TO = 4
"""A run that seems to grow is followed to this many times its duration."""


class Findings(NamedTuple):
    """What two solves of a run must agree on."""

    status: Int[Array, ""]
    growing: Bool[Array, ""]
    end_time: Float[Array, ""]
    error_integral: Float[Array, ""]
    values: Float[Array, " values"]
    overturned: Bool[Array, ""]
    """Whether the solve before had another verdict. A run that sensitive needs two more solves to confirm this one."""


def _shadows(x: Array) -> list[Array]:
    """Two fixed projections of an array, which show a change in it without a copy of it being kept."""
    directions = np.random.default_rng(0).choice([-1.0, 1.0], (min(2, x.size), *x.shape))
    return [jnp.sum(direction * x) for direction in directions]


def _measured(plan: Plan, constants: RunConstants, p: Progress) -> tuple[Array, Array]:
    """The numbers to compare, and for each the size against which a difference counts."""
    metrics, duration, scales = metrics_so_far(plan, p).measured(), plan.limits.duration, p.at.gauges.scales
    rows = len(p.at.y.delta) ** 0.5
    natural = NaturalSizes(duration, metrics["error_integral"] / duration, scales.state.delta * rows)
    of_input: list[tuple[Array, Array]] = []
    of_state: list[tuple[Array, Array]] = []
    for name, monitor in constants.monitors.items():
        if monitor.survives_chatter or not plan.chatters:
            x = metrics[name]
            size = jnp.where(jnp.isfinite(x), abs(x), 0) + monitor.least_size(p.at.tallies[name], natural)
            (of_input if monitor.of_input else of_state).append((x, size))
    for x, mean in ((p.at.y.delta, scales.state.delta), (p.at.y.delta_rate, scales.state.delta_rate)):
        if x is not None and not plan.chatters:
            of_state += [(shadow, _STATE_SHARE * (norm(x) + SMALL * mean * rows)) for shadow in _shadows(x)]
    of_state = [(x, jnp.where(scales.at_rest, jnp.inf, size)) for x, size in of_state]
    values, sizes = zip(*of_input, *of_state, strict=True)
    return jnp.stack(values), jnp.stack(sizes)


def _gap(earlier: Findings, now: Findings, sizes: Array, solves: Array) -> Array:
    """The largest relative difference, infinite if the verdicts differ."""
    differences = abs(now.values - earlier.values) / sizes
    bounded = jnp.max(jnp.where((now.values == earlier.values) | jnp.isinf(sizes), 0, differences))
    # The integral shows an escape that is about to turn back. It also holds the last step's overshoot, which tightening
    # hardly shrinks, so it counts for less each time.
    turning = abs(now.error_integral / earlier.error_integral - 1) * 4 / solves.astype(float) ** 2
    escaped = jnp.where(now.end_time == 0, 0, jnp.fmax(abs(earlier.end_time / now.end_time - 1), turning))
    gap = jnp.where(now.status == Status.ok.value, bounded, escaped / _ESCAPE_SHARE)
    return jnp.where((now.status == earlier.status) & (now.growing == earlier.growing) & ~jnp.isnan(gap), gap, jnp.inf)


def tightened(plan: Plan, constants: RunConstants, check: Check) -> Check:
    """The settings of the next solve."""
    max_dt = check.max_dt
    if constants.hardware is not None:
        # Otherwise the samples would set the same steps again, and the two solves would agree whatever their error.
        max_dt = jnp.minimum(max_dt, 1 / constants.hardware.hardware.rate)
    return check._replace(rtol=TIGHTENING * check.rtol, max_dt=max_dt / 2)


def _next_patience(plan: Plan, p: Progress) -> Array:
    """A tighter solve takes about twice the steps. One that takes far more has stalled, mostly on rounding."""
    stalled = (plan.limits.may_hand_over > 0) & (p.status == Status.ok.value)
    patience = jnp.where(stalled, 5 * p.steps + 3000, 3 * p.check.patience)
    return jnp.minimum(patience, plan.limits.most_patience)


def _followed_further(plan: Plan, p: Progress) -> Progress:
    """A settled run that seems to grow, set going again. A bounded response may well still be rising at the end."""
    check = p.check._replace(
        settled=jnp.array(False),
        end=_FOLLOWED_TO * plan.limits.duration,
        earlier_steps=p.check.earlier_steps + p.steps,
        patience=jnp.minimum(3 * _FOLLOWED_TO * p.steps + 3000, plan.max_steps),
    )
    at, zero = p.at._replace(gauges=p.at.gauges._replace(trend=Trend.start())), jnp.zeros_like(p.steps)
    return p._replace(at=at, steps=zero, status=zero + RUNNING, check=check)


def _after_following(plan: Plan, p: Progress) -> Progress:
    """The run as it was at its end. Unless it was followed all the way and levelled off, it is growing."""
    levelled_off = (p.status == Status.ok.value) & ~p.at.gauges.trend.growing
    duration = plan.limits.duration
    check = p.check._replace(settled=jnp.array(True), end=duration, levelled_off=levelled_off.astype(jnp.int32))
    return p._replace(at=p.at._replace(t=duration), status=jnp.full_like(p.status, Status.ok.value), check=check)


def review(plan: Plan, constants: RunConstants, p: Progress) -> Progress:
    """If a solve has just ended, settle its run's status, or start the next solve. The records are left alone."""
    if not plan.checked:
        return p
    p, check, limits = p._replace(check=jax.lax.stop_gradient(p.check)), p.check, plan.limits
    values, sizes = _measured(plan, constants, p)
    decided = (p.status == Status.ok.value) | ((p.status == Status.diverged.value) & ~is_rough(plan, check))
    verdict = jnp.where(decided, p.status, RUNNING)
    overturned = (check.solves > 1) & (check.earlier.status != RUNNING) & (check.earlier.status != verdict)
    now = Findings(verdict, is_growing(plan, p), p.at.t, p.at.tallies["error_integral"].value, values, overturned)
    discrepancy = _gap(check.earlier, now, sizes, check.solves) / jnp.where(check.solves > 1, 1, _CONVERGENCE)
    if p.at.gauges.summed_error is not None:
        # Samples often make the steps so short that all their errors together are within the accuracy.
        defined = ~jnp.isnan(jnp.sum(jnp.where(jnp.isinf(values), 0, values)))
        discrepancy = jnp.minimum(discrepancy, jnp.where(defined, p.at.gauges.summed_error, jnp.inf))
    agreed = decided & (discrepancy <= limits.accuracy) & ~check.earlier.overturned
    gave_up = ~decided & (p.steps >= check.patience)
    settled = agreed | gave_up | (check.solves + 1 >= limits.solves)

    ended = (p.status != RUNNING) & ~check.settled
    status = jnp.where(agreed | (p.status == Status.step_limit.value), p.status, Status.unresolved.value)
    final = check._replace(discrepancy=jnp.where(decided, discrepancy, jnp.nan), settled=jnp.array(True))
    following = tightened(plan, constants, check)._replace(
        solves=check.solves + 1,
        earlier_steps=check.earlier_steps + p.steps,
        earlier=now,
        patience=_next_patience(plan, p),
    )
    bare = p._replace(records=None)
    followed = is_followed(plan, check)
    result = bare._replace(status=status, check=final)
    result = optax.tree.where(agreed & now.growing, _followed_further(plan, result), result)
    result, settled = optax.tree.where(followed, _after_following(plan, bare), result), settled | followed
    bare = optax.tree.where(ended & settled, result, bare)
    bare = optax.tree.where(ended & ~settled, at_start(plan, constants, following, None), bare)
    return bare._replace(records=p.records)


def begin(plan: Plan, instance: Instance, gains: dict[str, Array] | None = None) -> tuple[RunConstants, Progress]:
    """A run before its first solve. `gains` replace those of the plan's controller for this run."""
    constants = RunConstants.of(instance, plan.controller, gains or {}, plan.survey)
    zero, count, limits = jnp.zeros(()), jnp.zeros((), jnp.int32), plan.limits
    check = Check(
        rtol=limits.rtol,
        max_dt=limits.max_dt,
        patience=limits.patience,
        solves=count,
        earlier_steps=count,
        earlier=None,
        discrepancy=zero + jnp.nan,
        settled=jnp.array(False),
        end=limits.duration,
        levelled_off=count - 1,
    )
    p = at_start(plan, constants, check, None)
    if plan.checked:
        no, values = jnp.array(False), jnp.zeros_like(_measured(plan, constants, p)[0])
        nothing = Findings(p.status, no, zero, zero, values, no)
        p = p._replace(check=check._replace(earlier=nothing))
    if plan.record is not None:
        loop = constants.closed_loop(plan.controller, zero, zero)
        one = jax.eval_shape(plan.record, loop, zero, p.at.y, p.at.input)
        p = p._replace(records=jax.tree.map(lambda x: jnp.zeros((len(plan.times), *x.shape), x.dtype), one))
    return constants, p
