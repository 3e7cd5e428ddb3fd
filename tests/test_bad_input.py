import contextlib
import io
import sys

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import REFERENCE

import neurocoord_jax as nc
from neurocoord_jax.cli.main import app, main
from neurocoord_jax.files import schema, tables
from neurocoord_jax.problem.graphs import MAX_FOLLOWERS

GOOD = REFERENCE / "paper-gains.toml"
TOO_LARGE = {
    "[" * 2000 + "]" * 2000: "nested more than 32 deep",
    "[" * 200 + "1" + "]" * 200: "nested more than 32 deep",
    "{a=" * 2000 + "1" + "}" * 2000: "nested more than 32 deep",
    "9" * 5000: "too many digits",
    "9" * 400: "too many digits",
    "0x" + "f" * 5000: "too many digits",
}


@pytest.mark.parametrize("value", TOO_LARGE, ids=lambda value: f"{value[:3]}{len(value)}")
def test_huge_values_are_named_in_a_file_and_on_the_command_line(value, cli, tmp_path):
    (tmp_path / "a.toml").write_text(GOOD.read_text() + f"\n[hardware]\nrate = {value}\n")
    assert TOO_LARGE[value] in cli("simulate", "a.toml", status=2)
    assert TOO_LARGE[value] in cli("simulate", GOOD, "--set", f"agents.mass={value}", status=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "solver.max_steps=1e39"], "solver.max_steps must be"),
        (["--set", "controller=3", "--weights", "w.npz"], "controller: should be a table, got 3"),
        (
            ["--set", "agents.mass={uniform=[{uniform=[1,2]},3]}"],
            "agents.mass: the bounds of a uniform must be numbers",
        ),
        (["--set", "a." * 2000 + "a=1"], "nested more than 32 deep"),
        (["--set", "agents.mass.²=1"], "pick an entry of the list"),
        (["--set", "leader.smooth=1"], "applies only to a path from leader.file"),
        (["--set", f"graph={{kind='grid',followers={MAX_FOLLOWERS + 1}}}"], "1 to 100,000 followers"),
    ],
)
def test_the_cause_is_named(arguments, cause, cli):
    assert cause in cli("simulate", GOOD, *arguments, status=2)


def test_a_uniform_inside_a_uniform_is_refused_in_python():
    with pytest.raises(nc.InputError, match="not another uniform"):
        nc.Uniform(nc.Uniform(0, 1), 2)


def printed_in_cp1252(arguments, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == 0
    return stream.buffer.getvalue().decode("cp1252")


def test_symbols_that_the_output_lacks_are_spelled_out(monkeypatch):
    monkeypatch.setattr(app, "registered_commands", list(app.registered_commands))
    app.command("say")(lambda: print("‖ẋ‖² ≤ λ δ, é"))
    assert printed_in_cp1252(["say"], monkeypatch) == "||x'||² <= lambda delta, é\n"


@pytest.mark.slow
@pytest.mark.parametrize("job", [["check", "kernel-consensus"], ["reproduce", "kernel-consensus", "--out", "r"]])
def test_commands_print_in_cp1252(job, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text = printed_in_cp1252(job, monkeypatch)
    assert "||" in text and "?" not in text


words = st.text("abcxyz_019", min_size=1, max_size=6)
scalars = st.one_of(
    st.booleans(),
    st.integers(-3, 8),
    st.sampled_from([10**9, 2**63, -(10**40), 1e39, 1e-320, 0.5, -0.0, float("inf")]),
    st.sampled_from(["", "python", "grid", "random", "kernel", "waypoints", "a.py:b", "\0", "é"]),
)
keys = st.sampled_from(["uniform", "per", "kind", "start", "edge", "offset", "followers", "t"])
toml_values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=2), max_leaves=6
)
TABLES = {
    "graph": schema.GRAPH_KEYS,
    "formation": schema.FormationTable.model_fields,
    "solver": schema.SolverTable.model_fields,
    "hardware": schema.HardwareTable.model_fields,
    "kernel": schema.KernelTable.model_fields,
    "leader": ["kind", "times", "points", "stop", "start", "start_velocity", "file", "columns", "smooth", "object"],
    "agents": ["kind", "mass", "mass.1", "quadratic", "position", "velocity", "relative_start"],
    "controller": ["kind", "k", "k2", "leakage", "weights", "growth"],
    "fault": ["start", "follower", "mass"],
    "policy": ["kind", "name"],
}
dotted_keys = st.sampled_from(
    [*schema.ScenarioFile.model_fields, *(f"{table}.{key}" for table, names in TABLES.items() for key in names)]
)


@settings(max_examples=400)
@given(
    st.sampled_from([GOOD, "kernel-consensus", "random-formations"]),
    st.dictionaries(dotted_keys, scalars | toml_values, min_size=1, max_size=2),
)
def test_any_values_give_a_scenario_or_a_message(name, overrides):
    with contextlib.suppress(nc.InputError):
        assert nc.load_scenario(name, overrides).duration > 0


@settings(max_examples=100)
@given(st.lists(words.filter(lambda word: not word.isdecimal()), min_size=1, max_size=4), toml_values)
def test_set_puts_any_toml_value_at_its_key(path, value):
    text = tomli_w.dumps({"value": [[value]]}).partition("=")[2]
    result = tables.overridden({}, tables.parse_assignments([f"{'.'.join(path).upper()} ={text}"]))
    for part in path:
        (result,) = [result[part], *result.keys() - {part}]
    assert result == [[value]]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"=.[]{},'\"\n #1²", "agents", "mass", "graph", "edges", "9" * 5000]), max_size=12))
def test_any_set_text_is_applied_or_refused(pieces):
    source = {"agents": {"mass": [1, 2]}, "graph": [{"edges": [[0, 1]]}]}
    with contextlib.suppress(nc.InputError):
        tables.overridden(source, tables.parse_assignments(["".join(pieces)]))
    assert source == {"agents": {"mass": [1, 2]}, "graph": [{"edges": [[0, 1]]}]}


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 30), st.sampled_from([*'[]{}=,."\n#-e0', ""]))))
def test_a_damaged_scenario_file_loads_or_is_refused(tmp_path_factory, edits):
    text, file = tables.PRESETS["stabilization"].read_text("utf-8"), tmp_path_factory.getbasetemp() / "damaged.toml"
    for place, removed, fragment in edits[:2]:
        place %= len(text)
        text = text[:place] + fragment + text[place + removed :]
    file.write_text(text, "utf-8")
    with contextlib.suppress(nc.InputError):
        assert nc.load_scenario(file).followers > 0
