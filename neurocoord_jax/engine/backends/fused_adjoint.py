"""Each run's loss and its gradient, from two kernels.

The first steps the runs, and writes the state before each accepted step on a tape. The second reads the tape
backwards, and pulls the loss's derivative through each of those steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from neurocoord_jax.compiling import quick_jit
from neurocoord_jax.engine import rollout, stepping
from neurocoord_jax.engine.backends import reference
from neurocoord_jax.engine.backends.contract import Differentiated
from neurocoord_jax.engine.backends.fused import (
    default_lanes,
    for_kernel,
    made_once,
    needs_check,
    note_check,
    rows_of,
    shared_row,
    table,
)
from neurocoord_jax.engine.backends.placement import current_device
from neurocoord_jax.engine.plan import Plan
from neurocoord_jax.engine.progress import RUNNING, Progress
from neurocoord_jax.engine.workers import cores
from neurocoord_jax.fusion.kernel import Kernel, Step
from neurocoord_jax.fusion.runtime import array_types
from neurocoord_jax.fusion.scalars import Unsupported
from neurocoord_jax.fusion.tables import Layout, word_type
from neurocoord_jax.system.constants import RunConstants

_TAPE_BYTES = 2**30
"""On a GPU, the tape may instead take an eighth of JAX's memory, in the part that JAX leaves free."""


class _Taping(NamedTuple):
    progress: Progress
    length: Array


class _Rewinding(NamedTuple):
    by_constants: RunConstants
    by_progress: Progress
    """The loss's derivatives, from the steps that have been rewound."""
    left: Array


def _forward(plan: Plan, constants: RunConstants, run: _Taping) -> Step:
    p, decision, _ = stepping.take_step(plan, constants, run.progress)
    slot = jnp.where(decision.accepted, run.length, plan.max_passes)
    written = jax.tree.map(lambda x: x[None], (slot, (run.progress, decision)))
    return Step(_Taping(p, run.length + decision.accepted), p.status == RUNNING, *written)


def _backward(entry: Layout, plan: Plan, constants: RunConstants, tape: Array, run: _Rewinding) -> Step:
    p, decision = entry.unpack(
        jax.lax.dynamic_index_in_dim(tape, run.left - 1, keepdims=False, allow_negative_indices=False)
    )
    sums = rollout.pull_back(plan, constants, p, decision._replace(accepted=jnp.array(True)), run[:2])
    return Step(_Rewinding(*sums, run.left - 1), run.left > 1)


def _unread_totals(loss: Callable, *arguments: Any) -> list[bool]:
    jaxpr = jax.make_jaxpr(lambda *arguments: loss(*arguments)[0])(*arguments).jaxpr
    _, read, _ = jax.tree.unflatten(jax.tree.structure(arguments), dce_jaxpr(jaxpr, [True])[1])
    return [not total for total in rollout.totals(read)]


@made_once
def _kernels(what: Differentiated, job: Layout, types: Any, word: np.dtype, most_bytes: int) -> tuple[Kernel, Kernel]:
    plan, varied, others, objective = job.tree
    constants, start = jax.eval_shape(what.begin, plan, varied, others)
    count = jnp.zeros((), jnp.int32)
    if plan.max_passes * rollout.state_bytes(start) > most_bytes:
        raise Unsupported("the runs' steps do not fit on the kernel's tape")
    shared, fixed = Layout.of(plan), Layout.of(constants)
    forward = Kernel(_forward, shared, [fixed], Layout.of(_Taping(start, count)), types, slots=plan.max_passes)

    needed = rollout.needed(start, _unread_totals(what.loss, plan, start, objective))
    moved = eqx.filter(eqx.filter(constants, what.moved(constants)), rollout.is_real)
    rewinding = Layout.of(_Rewinding(moved, eqx.filter(start, needed), count))
    tape = Layout.of(jax.ShapeDtypeStruct((plan.max_passes, forward.entry.width), word))
    step = functools.partial(_backward, forward.entry)
    return forward, Kernel(step, shared, [fixed, tape], rewinding, types)


@functools.partial(quick_jit, static_argnames="what")
def _started(what: Differentiated, plan: Plan, varied: Any, others: Any) -> tuple[Array, Array]:
    constants, start = jax.vmap(what.begin, (None, 0, 0))(plan, varied, others)
    return table(constants), table(_Taping(start, jnp.zeros_like(start.steps)))


@functools.partial(quick_jit, static_argnames=("what", "taping", "rewinding"))
def _seeded(what: Differentiated, taping: Layout, rewinding: Layout, plan: Plan, objective: Any, ends: Array) -> tuple:
    """The losses with their reports, and the runs as they start to be rewound."""

    def one(run: _Taping) -> tuple:
        like = rewinding.tree
        reals, rest = rollout.split_like(run.progress, like.by_progress)
        loss, slope = jax.value_and_grad(lambda x: what.loss(plan, eqx.combine(x, rest), objective), has_aux=True)(
            reals
        )
        return loss, _Rewinding(optax.tree.zeros_like(like.by_constants), slope, run.length)

    losses, seeds = jax.vmap(one)(rows_of(taping, ends))
    return losses, table(seeds)


@functools.partial(quick_jit, static_argnames=("what", "rewinding"))
def _gradients(what: Differentiated, rewinding: Layout, plan: Plan, varied: Any, others: Any, rewound: Array) -> Any:
    def one(varied: Any, others: Any, run: _Rewinding) -> Any:
        def begin(varied: Any) -> tuple:
            return rollout.split_like(what.begin(plan, varied, others), run[:2])[0]

        return jax.vjp(begin, varied)[1](run[:2])[0]

    return jax.vmap(one)(varied, others, rows_of(rewinding, rewound))


def losses_and_gradients(what: Differentiated, plan: Plan, varied: Any, others: Any, objective: Any) -> tuple:
    """`(losses, reports), gradients` for a leading axis of runs. Raises `Unsupported` if no kernel serves."""
    device, count = current_device(), len(jax.tree.leaves(varied)[0])
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], jnp.result_type(x)), (varied, others))
    room = min(max(_TAPE_BYTES, (device.memory_stats() or {}).get("bytes_limit", 0) // 8), 2**33)
    suited = for_kernel(plan)
    job = Layout.of((suited, *one, jax.tree.map(jnp.asarray, objective)))
    forward, backward = _kernels(what, job, array_types(device), word_type(), room // count)

    def first(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[: reference.CHECKED_RUNS], jax.device_get(tree))

    if check := needs_check(backward, device):
        by_vmap = functools.partial(reference.losses_and_gradients, what)
        expected = reference.on_the_cpu(by_vmap, plan, *first((varied, others)), objective)
    shared, lanes, tape = shared_row(suited), default_lanes(device, cores()), forward.new_output(count)
    constant_rows, starts = _started(what, suited, varied, others)
    ends = forward.finish([shared, constant_rows], starts, tape, lanes, lambda run: run.progress.status == RUNNING)
    losses, seeds = _seeded(what, forward.state, backward.state, suited, objective, ends)
    nothing = backward.new_output(count)
    rewound = backward.finish([shared, constant_rows, tape], seeds, nothing, lanes, lambda run: run.left > 0)
    gradients = _gradients(what, backward.state, suited, varied, others, rewound)
    if check:
        note_check(backward, reference.gradients_agree(first(gradients), expected.result()[1]))
    return losses, gradients
