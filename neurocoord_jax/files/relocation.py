"""Naming a scenario's files from another folder."""

import os
from pathlib import Path

from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.record import named_files


def relative_files(scenario: Scenario, folder: Path) -> dict[str, str]:
    """The dotted keys that name files, with paths from `folder`. They survive a move, and show no home folder."""
    keys = {}
    for key, table, name in named_files(scenario.source):
        named = scenario.folder / table[name]
        file = named.parent.resolve() / named.name
        try:
            keys[key] = Path(os.path.relpath(file, folder.resolve())).as_posix()
        except ValueError:  # On Windows, no relative path leads to another drive.
            keys[key] = str(file)
    return keys
