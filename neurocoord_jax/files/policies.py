"""Which policies a scenario file asks to compare."""

import warnings
from collections.abc import Sequence

from neurocoord_jax.analysis.comparison import kernel_policies, paper_policies
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.control.probing import check_law
from neurocoord_jax.exceptions import InputError, unknown
from neurocoord_jax.files.parts import KINDS, read_flag
from neurocoord_jax.files.scenarios import source_of
from neurocoord_jax.files.schema import kind_name
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.problem.vehicles.contract import Vehicle


def _standard(scenario: Scenario) -> tuple[dict[str, Controller], set[str]]:
    """The scenario's controller and its paper's policies, and the names of those that use the network."""
    own, learned = scenario.controller, set()
    if scenario.agents.order == 1:
        standard = kernel_policies(own)
    else:
        standard = paper_policies(own, None)
        learned = set(standard) - {"no-nn"}
    if own is not None and type(own) not in map(type, standard.values()):
        standard = {"controller": own, **standard}
    return standard, learned


def _check_fits(scenario: Scenario, law: Controller, learned: bool) -> None:
    """Refuse a policy before anything is trained or compiled."""
    agents = scenario.agents
    law.check_fits(*scenario.template.team)
    check_law(law, scenario.template)
    given = getattr(scenario.controller, "network", None) is not None
    if learned and not given and isinstance(agents, Vehicle) and agents.approximation() is None:
        raise InputError(
            f"no network can be trained, since {type(agents).__name__} has no approximation() for the expert to "
            "drive: pass --weights from `neurocoord train --log`, or choose laws without a network"
        )


def _fitting(scenario: Scenario, policies: dict[str, Controller], learned: set[str]) -> dict[str, Controller]:
    """Those that fit the agents, with a warning about the others."""
    fitting, misfits = {}, dict[str, list[str]]()
    for name, law in policies.items():
        try:
            _check_fits(scenario, law, name in learned)
            fitting[name] = law
        except InputError as error:
            if law is scenario.controller:
                raise
            misfits.setdefault(str(error), []).append(name)
    if not fitting:
        raise InputError(f"none of the papers' policies fits, so list your own as [[policy]]: {next(iter(misfits))}")
    for reason, names in misfits.items():
        warnings.warn(f"left out {', '.join(names)}: {reason}", stacklevel=3)
    return fitting


def choose_policies(scenario: Scenario, names: Sequence[str] | None = None) -> tuple[dict[str, Controller], set[str]]:
    """The policies, and the names of those that are still to be given the trained network.

    Without `names`, they are the file's `[[policy]]` tables, or else its controller and those of its paper's policies
    that fit the agents. A name may also be a kind of controller, which has its default gains.
    """
    standard, learned = _standard(scenario)
    if not (names or scenario.policies):
        chosen = _fitting(scenario, standard, learned)
        return chosen, learned & chosen.keys()
    tables = source_of(scenario).get("policy", [])
    for name, table in zip(scenario.policies, tables if isinstance(tables, list) else [tables], strict=True):
        learned.discard(name)
        learned |= {name} if read_flag("policy.network", table.get("network", False)) else set()
    # The kernel law needs its table, so it is known only as the scenario's own controller.
    plain = {name: kind() for name, kind in KINDS[Controller].items() if name != "kernel"}
    known = {**plain, **standard, **scenario.policies}
    chosen = {}
    for given in names or scenario.policies:
        name = given if given in known else kind_name(given)
        if name not in known:
            raise unknown("policy", given, known)
        chosen[name] = known[name]
        try:
            _check_fits(scenario, chosen[name], name in learned)
        except InputError as error:
            raise InputError(f"policy '{name}': {error}") from None
    return chosen, learned & chosen.keys()
