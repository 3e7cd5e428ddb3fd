import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from neurocoord_jax.files.scenarios import build_scenario

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in {
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", path.read_text(), re.M)
            }


def test_the_scenario_examples_load():
    tables = tomllib.loads(blocks("scenarios.md", "toml")[0])
    scenario = build_scenario(tables | tomllib.loads(blocks("real-links.md", "toml")[0]))
    assert (scenario.followers, len(scenario.switches), len(scenario.faults)) == (3, 1, 1)


def test_the_examples_of_an_own_model_and_a_robot_run():
    names = {}
    exec("import jax\n" + "\n".join([*blocks("real-links.md", "python"), *blocks("python.md", "python")[2:]]), names)
    np.testing.assert_allclose(names["u"], [-0.2, -0.08, 0], atol=1e-6)
    assert names["scenario"].followers == 4
