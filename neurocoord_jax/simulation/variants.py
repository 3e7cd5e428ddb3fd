"""Sweeping several variants of a job, which differ only in their numbers, in one compilation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from neurocoord_jax.compiling import quick_filter_jit
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.engine.batching import Costs
from neurocoord_jax.engine.plan import without_settings
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.presentable import Presentable
from neurocoord_jax.problem import values
from neurocoord_jax.problem.scenario import Instance, Scenario, placed
from neurocoord_jax.simulation.bars import bar_in_a_terminal
from neurocoord_jax.simulation.record import describe, plain
from neurocoord_jax.simulation.sampling import undefined_starts, warn_of_undefined_starts
from neurocoord_jax.simulation.solving import Runs, solve_first
from neurocoord_jax.simulation.sweep import OnProgress, Sweep, check_size


@dataclasses.dataclass(frozen=True, repr=False)
class GridSweep(Presentable):
    """One sweep for each combination of the `axes`' values, the last axis varying fastest.

    >>> import jax, neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> grid = nc.sweep_grid(scenario, nc.Consensus(), {"controller.k": [2, 20]}, 4, jax.random.key(0))
    >>> [cell["at"] for cell in grid.summary()["cells"]]
    [{'controller.k': 2}, {'controller.k': 20}]
    """

    axes: dict[str, Sequence[Any]]
    sweeps: list[Sweep]


def _stacked(variants: Sequence[Any]) -> tuple[Any, Any]:
    """The leaves in which the variants differ, along a new axis, and the others. A large table is held only once."""
    differs = jax.tree.map(lambda first, *others: not all(np.array_equal(first, x) for x in others), *variants)
    varying = [eqx.filter(variant, differs) for variant in variants]
    shared = jax.tree.map(np.asarray, eqx.filter(variants[0], differs, inverse=True))
    return jax.tree.map(lambda *x: np.stack(x), *varying), shared


@quick_filter_jit
def _draw(
    templates: tuple[Instance, Instance],
    gains: dict[str, Array],
    relative_start: bool,
    key: PRNGKeyArray,
    variant: Array,
    index: Array,
) -> tuple:
    def one(variant: Array, index: Array) -> tuple:
        varying, own = jax.tree.map(lambda rows: rows[variant], (templates[0], gains))
        template = eqx.combine(varying, templates[1])
        return placed(values.draw(template, jax.random.fold_in(key, index)), relative_start), own

    return jax.vmap(one)(variant, index)


def _with_room_for_all(templates: list[Instance]) -> list[Instance]:
    """The templates, each with buffers large enough for the sampled mode of any of them."""
    hardware = [template.hardware for template in templates if template.hardware is not None]
    room: Any = {
        name: max((getattr(each, name) for each in hardware), default=0) for name in ("most_samples", "most_delay")
    }
    return [dataclasses.replace(t, hardware=t.hardware and dataclasses.replace(t.hardware, **room)) for t in templates]


def sweep_variants(
    variants: Sequence[tuple[Scenario, Controller]],
    n: int,
    key: PRNGKeyArray,
    *,
    batch_size: int | None = None,
    progress: OnProgress | None = None,
) -> list[Sweep]:
    """A sweep of each scenario under its controller. All meet the same random draws.

    Variants that differ only in numbers, gains included, share one compilation and one batch. A different shape
    or setting, such as the size of the team or the duration, compiles apart.

    >>> import jax, neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> soft, stiff = sweep_variants([(scenario, nc.Consensus(k)) for k in (2, 20)], 4, jax.random.key(0))
    >>> bool((stiff.metrics.error_integral < soft.metrics.error_integral).all())
    True
    """
    check_size(n)
    check_size(n * len(variants))
    templates = _with_room_for_all([scenario.template for scenario, _ in variants])
    groups: dict[tuple, list[int]] = {}
    for k, (scenario, controller) in enumerate(variants):
        controller.check_fits(*scenario.template.team)
        numbers = (templates[k], controller.gains)
        rest = plain(controller.with_gains(dict.fromkeys(controller.gains, jnp.zeros(()))))
        shape = (
            # The structure holds the functions themselves, where `rest` has only their names.
            jax.tree.structure((numbers, controller)),
            tuple(map(np.shape, jax.tree.leaves(numbers))),
            scenario.relative_start,
            repr(rest),
        )
        groups.setdefault(shape, []).append(k)
    if not groups:
        raise InputError("there are no variants to sweep")

    sweeps = {}
    for members in groups.values():
        scenario, controller = variants[members[0]]
        gains = jax.tree.map(lambda *x: np.stack(x), *(variants[k][1].gains for k in members))
        stacked = (_stacked([without_settings(templates[k]) for k in members]), gains)

        def source(numbers: np.ndarray, stacked: Any = stacked, relative: bool = scenario.relative_start) -> tuple:
            return _draw(stacked[0], stacked[1], relative, key, numbers // n, (numbers % n).astype(np.uint32))

        runs = Runs(templates[members[0]], controller, source, lanes=batch_size)
        with bar_in_a_terminal("Sweeping variants", n * len(members), progress) as advance:
            outcome, total = solve_first(runs, n * len(members), advance)
        share = len(members)
        costs = Costs(
            total.compile_seconds / share, total.run_seconds / share, total.lane_steps // share, total.backend
        )
        for place, k in enumerate(members):
            rows = jax.tree.map(lambda x, start=place * n: x[start : start + n], outcome)
            sweeps[k] = Sweep(**rows.ending, record=describe(*variants[k], key), **costs._asdict())
    for k, (scenario, _) in enumerate(variants):
        warn_of_undefined_starts(np.flatnonzero(undefined_starts(scenario, sweeps[k].status, sweeps[k].end_time)))
    return [sweeps[k] for k in range(len(variants))]
