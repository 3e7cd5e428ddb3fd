"""Which policies a scenario file asks to compare."""

from collections.abc import Sequence

from neurocoord_jax.analysis.comparison import kernel_policies, paper_policies
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.exceptions import unknown
from neurocoord_jax.files.parts import KINDS, kind_name, read_flag
from neurocoord_jax.files.scenarios import source_of
from neurocoord_jax.problem.scenario import Scenario


def choose_policies(scenario: Scenario, names: Sequence[str] | None = None) -> tuple[dict[str, Controller], set[str]]:
    """The policies, and the names of those that are still to be given the trained network.

    Without `names`, they are the file's `[[policy]]` tables, or else its paper's policies and its controller.
    """
    own, learned = scenario.controller, set()
    if scenario.agents.order == 1:
        standard = kernel_policies(own)
    else:
        standard = paper_policies(own, None)
        learned = set(standard) - {"no-nn"}
    if own is not None and type(own) not in map(type, standard.values()):
        standard = {"controller": own, **standard}
    tables = source_of(scenario).get("policy", [])
    for name, table in zip(scenario.policies, tables if isinstance(tables, list) else [tables], strict=True):
        learned.discard(name)
        learned |= {name} if read_flag("policy.network", table.get("network", False)) else set()
    plain = {name: KINDS[Controller][name]() for name in ("pd", "sliding-mode", "funnel", "expert")}
    known = {**plain, **standard, **scenario.policies}
    chosen = {}
    for given in names or scenario.policies or standard:
        name = given if given in known else kind_name(given)
        if name not in known:
            raise unknown("policy", given, known)
        chosen[name] = known[name]
        chosen[name].check_fits(*scenario.template.team)
    return chosen, learned & chosen.keys()
