"""Comparing controllers on the same instances."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from neurocoord_jax.analysis.statistics import paired, summarise
from neurocoord_jax.control.contract import Compensator, Controller
from neurocoord_jax.control.laws import Adaptive, Consensus, ExactCompensation, GrowthAware, NonAdaptive
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.sweep import OnProgress, Sweep, sweep


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One sweep per policy, all on the same instances. The first policy is the baseline."""

    sweeps: dict[str, Sweep]

    def summary(self) -> dict[str, Any]:
        """Each policy's summary, and its paired differences from the baseline."""
        (baseline, first), *others = self.sweeps.items()
        return {
            "policies": {name: summarise(result) for name, result in self.sweeps.items()},
            "baseline": baseline,
            "paired": {name: paired(result, first) for name, result in others},
        }


def paper_policies(controller: Controller | None, network: Compensator | None) -> dict[str, Controller]:
    """The paper's three policies and the growth-aware law, with the gains that `controller` has."""
    gains = {} if controller is None else controller.gains

    def law(kind: type[Controller], network: Compensator | None) -> Controller:
        if type(controller) is kind:
            return controller.replace(network=network)
        return kind(**{name: gains[name] for name in kind.gain_fields() if name in gains}, network=network)

    return {
        "adaptive": law(Adaptive, network),
        "no-nn": law(Adaptive, None),
        "non-adaptive": law(NonAdaptive, network),
        "growth-aware": law(GrowthAware, network),
    }


def kernel_policies(controller: Controller | None) -> dict[str, Controller]:
    """Kernel compensation, if `controller` has it, and the two baselines with the same gains."""
    law = controller if isinstance(controller, Consensus) else Consensus()
    baselines: dict[str, Controller] = {"none": Consensus(law.k), "exact": ExactCompensation(law.k)}
    return baselines if law.network is None else {"kernel": law, **baselines}


def compare(
    scenario: Scenario,
    policies: Mapping[str, Controller],
    n: int,
    key: PRNGKeyArray,
    *,
    batch_size: int | None = None,
    progress: OnProgress | None = None,
) -> Comparison:
    """Sweep each of the named controllers over instances 0 to `n - 1` of the stream `key`."""
    if not policies:
        raise InputError("there are no policies to compare")
    for controller in policies.values():
        controller.check_fits(*scenario.template.team)
    options: dict[str, Any] = {"keep_error": True, "batch_size": batch_size, "progress": progress}
    return Comparison({name: sweep(scenario, law, n, key, **options) for name, law in policies.items()})
