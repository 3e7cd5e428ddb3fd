import tomllib

import numpy as np
import pytest
from oracle import REFERENCE, assert_meets_reference


@pytest.mark.parametrize("name", sorted(path.stem for path in REFERENCE.glob("*.toml")))
def test_reference_case_is_met_at_default_settings_in_float32(name, cli):
    assert_meets_reference(name, cli("simulate", REFERENCE / f"{name}.toml", "--json"))


def test_a_start_thousands_of_kilometres_away_loses_nothing(cli):
    tables = tomllib.loads((REFERENCE / "paper-gains.toml").read_text())
    away = np.array([4e6, -3e6, 0])
    points, position = (np.add(x, away).tolist() for x in (tables["leader"]["points"], tables["agents"]["position"]))
    moved = ("--set", f"leader.points={points}", "--set", f"agents.position={position}")
    result = cli("simulate", REFERENCE / "paper-gains.toml", *moved, "--json")
    result["final"]["position"] -= away
    assert_meets_reference("paper-gains", result)
