"""The ways in which a scenario's runs can fail, and the measures that lead a search to each."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from neurocoord_jax.analysis.subsets import Population
from neurocoord_jax.problem.success import Limit
from neurocoord_jax.simulation.keeping import badness
from neurocoord_jax.simulation.sweep import Sweep
from neurocoord_jax.system.loop import ClosedLoop
from neurocoord_jax.system.metrics import Status
from neurocoord_jax.system.state import State

UNDECIDED = "unresolved"
STRAIN_TIMES = np.geomspace(1e-6, 1, 19)
"""When `strain` is recorded, in shares of the duration. Under high gains, an escape comes at once or never."""
_ESCAPE_GUIDES = 4
"""The two parts of `strain`, the speed's steepest rise, and the final error."""
_MINOR_WEIGHT = 0.1
"""Of a guide that led to no failure."""


def strain(loop: ClosedLoop, t: Array, y: State, u: Array) -> Float[Array, " 2"]:
    """What is large in a run that nearly escapes: the speed relative to the formation, and the input, both squared.

    The metrics are no such guides. A weakly linked team escapes most easily, and its error along the graph is small.
    """
    return jnp.stack([jnp.sum(y.actuated**2), jnp.sum(u**2)])


class Ways:
    """A cause for each end of a limit, then `diverged`, `growing` and `UNDECIDED`.

    The guides are each end's metric, then the user's `guides`, and then those for escapes and growth.
    """

    def __init__(self, limits: Mapping[str, Limit], guides: Sequence[str] = ()) -> None:
        self.limits, self.own_guides = limits, tuple(guides)
        self.ends: list[tuple[str, float, float]] = []
        """For each end of a limit: its metric, the sign that makes it an upper end, and its value."""
        self.causes: list[str] = []
        for metric, limit in limits.items():
            for sign, symbol, end in ((1.0, ">", limit.at_most), (-1.0, "<", limit.at_least)):
                if end is not None:
                    self.ends.append((metric, sign, end))
                    self.causes.append(f"{metric} {symbol} {end:g}")
        self.causes += ["diverged", "growing", UNDECIDED]

    def judged(self, scores: np.ndarray, runs: Sweep, strains: Float[np.ndarray, "runs times 2"]) -> Population:
        """The members with these scores, given their runs."""
        metrics, diverged = runs.metrics.measured(), runs.status == Status.diverged
        missed = [runs.bounded & ~(sign * metrics[metric] <= sign * end) for metric, sign, end in self.ends]
        causes = [*missed, diverged, runs.ok & runs.growing, ~runs.ok & ~diverged]
        rises = np.diff(np.sqrt(strains[..., 0]), axis=1) / np.diff(STRAIN_TIMES)
        guides = [
            *(sign * metrics[metric] for metric, sign, _ in self.ends),
            *(badness(runs, metric, self.limits) for metric in self.own_guides),
            *np.fmax.reduce(strains, axis=1).T,
            np.fmax.reduce(rises, axis=1),
            metrics["final_error"],
        ]
        return Population(scores, np.column_stack(guides).astype(float), np.column_stack(causes))

    def weights(self, met: Bool[np.ndarray, " causes"]) -> Float[np.ndarray, " guides"]:
        """Most of each level goes to the guides of the causes that were `met`."""
        limits = np.where(met[: len(self.ends)], 1, _MINOR_WEIGHT)
        escapes = (1 if met[len(self.ends) :].any() else _MINOR_WEIGHT) / _ESCAPE_GUIDES
        return np.concatenate([limits, np.ones(len(self.own_guides)), np.full(_ESCAPE_GUIDES, escapes)])
