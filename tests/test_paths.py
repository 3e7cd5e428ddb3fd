from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import case, run
from scipy.interpolate import CubicSpline

import neurocoord_jax as nc

SAMPLES = Path(__file__).parent / "data" / "paths"
TIMES = [0, 0.01, 1, 2]
POINTS = np.array([[0, 0, 1], [0.01, 0, 1], [1, 0.5, 1], [2, 2, 1.5]])
ROWS = "0,0,0,1\n0.01,0.01,0,1\n1,1,0.5,1\n2,2,2,1.5\n"
OWN_NAMES = {"t": "stamp", "x1": "east", "x2": "north", "x3": "up"}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "a.csv").write_text(text, encoding="utf-8")
        return nc.read_path(tmp_path / "a.csv", **options)

    return read


def assert_is_the_path(path, dimension=3):
    np.testing.assert_array_equal(path.times, TIMES)
    np.testing.assert_array_equal(path.points, POINTS[:, :dimension])


def following(file, duration=2, **keys):
    return case("one-follower", duration=duration, leader={"kind": "waypoints", "file": str(file), **keys})


@pytest.mark.parametrize(
    "name",
    [
        "axes-from-zero.csv",
        "commented-header.dat",
        "other-units.csv",
        "quote-in-title.csv",
        "spaces-and-unix-times.txt",
    ],
)
def test_a_robots_file_reads_as_it_is(name):
    assert_is_the_path(nc.read_path(SAMPLES / name), 2 if name.endswith(".dat") else 3)


@pytest.mark.parametrize("columns", [OWN_NAMES, {"t": 1, "x1": 2, "x2": 3, "x3": 4}, {**OWN_NAMES, "t": 1}])
def test_columns_and_units_settle_a_files_own_names(columns):
    assert_is_the_path(nc.read_path(SAMPLES / "own-names.csv", columns, {"t": "ns"}))
    assert_is_the_path(following(SAMPLES / "own-names.csv", columns=columns, units={"t": "ns"}).leader)


def test_the_messages_lead_to_the_options(cli):
    job = ["simulate", "stabilization", "--set", f"leader={{kind='waypoints',file='{SAMPLES / 'own-names.csv'}'}}"]
    message = cli(*job, status=2)
    assert "1 'stamp', 2 'east [m]', 3 'north [m]'" in message and "columns = {" in message
    for name, column in OWN_NAMES.items():
        job += ["--set", f"leader.columns.{name}={column}"]
    assert 'units = { t = "ns" }' in cli(*job, status=2)
    assert "must be 0 unless leader.times cover the run" in cli(*job, "--set", "leader.units.t=ns", status=2)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("# t, x, y, z\n" + ROWS.replace(",", " "), {}),
        ("% t x y z\n" + ROWS.replace(",", "   ").replace("\n1 ", "\n# a pause, of 1 s\n\n  1 "), {}),
        ("The columns t x y z are in SI\nt,x,y,z\n" + ROWS, {}),
        ("timestamp,pos_x,pos_y,pos_z\n" + ROWS, {}),
        ("t,x,y,z,timestamp,px\n" + ROWS.replace("\n", ",7,8\n"), {}),
        ("t,x,y,alt\n" + ROWS, {"columns": {"z": "ALT"}}),
        ("t,x,y,z (furlong)\n" + ROWS, {"units": {"x3": "m"}}),
        (ROWS, {"columns": {"t": 1, "x1": 2, "x2": 3, "x3": 4}}),
        ("# flight 7\n" + ROWS.replace(",", " "), {"columns": {"t": 1, "x1": 2, "x2": 3, "x3": 4}}),
        ("rate;100\n" + ROWS.replace(",", ";").replace(".", ","), {"columns": {"t": 1, "x1": 2, "x2": 3, "x3": 4}}),
    ],
)
def test_other_layouts_read_as_the_clean_one(text, options, read):
    assert_is_the_path(read(text, **options))


@pytest.mark.parametrize("title", ["x4", "z_mm", "pos_z", "Z position", "altitude", "z1", "pose.position.z"])
def test_a_column_that_looks_like_an_axis_is_never_dropped_in_silence(title, read):
    with pytest.raises(nc.InputError, match=r"looks like an axis|no column 'x3'"):
        read(f"t,x,y,{title}\n{ROWS}")
    with pytest.warns(UserWarning, match=f"'{title}' looks like an axis"):
        assert_is_the_path(read(f"t,x,y,{title}\n{ROWS}", columns={"x1": "x", "x2": "y"}), 2)


@pytest.mark.parametrize("title", ["qz", "vz", "yaw", "accel_z", "size"])
def test_other_columns_make_no_difference(title, read):
    assert_is_the_path(read(f"t,x,y,{title}\n{ROWS}"), 2)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("t,x,y,z (mm)\n" + ROWS, {"units": {"x3": "cm"}}, "its title gives the unit 'mm', and units gives 'cm'"),
        ("t,x,y,z (ms)\n" + ROWS, {}, "'ms' is not a unit of x3"),
        ("t,x,y,z\n" + ROWS, {"columns": {"x3": "heigth"}}, "no column 'heigth'"),
        ("t,x,y,z\n" + ROWS, {"columns": {"x3": 9}}, "no column 9"),
        ("t,x,y,z\n" + ROWS, {"columns": {"x1": 2, "x2": "x", "x3": 4}}, "for both"),
        ("t,x,y,z\n" + ROWS, {"columns": {"east": "x1"}}, "columns has the key 'east'"),
        ("t,x,y,z\n" + ROWS, {"columns": ["t"]}, "columns must be a table"),
        ("t,x,y,z\n" + ROWS, {"smooth": True}, "smooth must be a number of seconds"),
        ("t,x,y,z\n" + ROWS + "3,1,1,1,1,1,1\n", {}, "row 6: there are more cells"),
        ("t,x\n0,0\n1700000000,1\n", {}, "row 2, column 't': 0 s is not a Unix time"),
        ("# time stamp x y heading\n" + ROWS.replace(",", " "), {}, "row 2: there are fewer cells"),
        ("t x y yaw\n0 1 2 3\n1 2 3\n", {}, "row 3: there are fewer cells"),
        (ROWS, {}, "4 columns without titles"),
        ("0,oops\n1,1\n2,2\n", {"columns": {"t": 1, "x1": 2}}, "row 1, column '2': 'oops'"),
        ("duration,x^0,x^1\n1,0,1\n1,2,1\n", {}, "row 3: the position jumps by 1 m"),
        ("duration,x^0,x^1\n1,0,1\n1,1,0\n", {}, "row 3: the velocity jumps by 1 m/s"),
        ("duration,x^0,x^1\n0,0,1\n", {}, "row 2, column 'duration': it must be positive"),
        ("duration,x^0,x^1\n1,0,1\n", {"smooth": 1}, "holds polynomials"),
    ],
)
def test_what_is_ambiguous_is_named(text, options, cause, read):
    with pytest.raises(nc.InputError, match=cause):
        read(text, **options)


def test_crazyswarms_polynomials_count_each_pieces_own_time():
    leader = following(SAMPLES / "polynomials.csv", duration=3).template.leader
    motion = jax.jit(jax.vmap(leader.motion))(np.array([1.0, 2, 3]))
    np.testing.assert_allclose(motion.position, [[0.5, 0, 1], [1.25, 0.125, 1], [1.5, 1, 1]])
    np.testing.assert_allclose(motion.velocity[1], [0.5, 0.375, 0])
    np.testing.assert_allclose(motion.acceleration[1], [-0.5, 0.75, 0])
    assert leader.built_in and leader.next_break(1.0) == 3
    with pytest.raises(nc.InputError, match=r"end at 3 s at a speed of 1\.5"):
        following(SAMPLES / "polynomials.csv", duration=4)


def circuit(t):
    return np.column_stack([5 * np.sin(t / 2), 3 * np.cos(t / 3), 1 + 0.05 * np.exp(-(((t - 20) / 0.1) ** 2))])


def recording(file, rows, noise=0.0, decimals=12):
    t = np.linspace(0, 40, rows)
    points = circuit(t) + np.random.default_rng(0).normal(0, noise, (rows, 3))
    pd.DataFrame(points.round(decimals), t, list("xyz")).to_csv(file, index_label="t")
    return file


def spline(path):
    return CubicSpline(path.times, path.points, bc_type=((1, path.start_velocity), (1, path.end_velocity)))


def test_smoothing_recovers_a_noisy_recordings_acceleration(tmp_path):
    file, t = recording(tmp_path / "a.csv", 4001, noise=0.01), np.linspace(2, 38, 500)
    rough, smooth = nc.read_path(file), following(file, smooth=1).leader
    assert (len(rough.times), len(smooth.times)) == (4001, 41)
    assert np.abs(spline(rough)(t, 2)).max() > 100
    np.testing.assert_allclose(spline(smooth)(t)[:, :2], circuit(t)[:, :2], atol=0.005)
    np.testing.assert_allclose(spline(smooth)(t, 2)[:, 0], -1.25 * np.sin(t / 2), atol=0.07)


def test_smoothing_averages_rows_of_one_time(read):
    np.testing.assert_allclose(read("t,x\n0,0\n1,1\n1,3\n2,4\n", smooth=1).points, [[0], [2], [4]])


@pytest.mark.parametrize(("noise", "decimals", "within"), [(0, 12, 1e-4), (0, 3, 3e-3), (1e-3, 12, 5e-3)])
def test_a_long_path_has_few_pieces_and_keeps_a_brief_feature(noise, decimals, within, tmp_path):
    path, t = nc.read_path(recording(tmp_path / "a.csv", 100_000, noise, decimals)), np.linspace(0, 40, 4001)
    assert len(path.times) < 300
    np.testing.assert_allclose(spline(path)(t), circuit(t), atol=within)


@pytest.mark.slow
def test_a_long_noisy_path_takes_few_steps(tmp_path):
    result = run(following(recording(tmp_path / "a.csv", 100_000, noise=1e-3), duration=40))
    assert result.status == nc.Status.ok and result.steps < 2000
    np.testing.assert_allclose(result.leader_position, circuit(np.asarray(result.t)), atol=5e-3)


@settings(max_examples=100)
@given(
    points=st.lists(st.tuples(*[st.integers(-(10**6), 10**6)] * 3), min_size=2, max_size=6),
    separator=st.sampled_from([",", ", ", ";", "\t", "|", " ", "  \t"]),
    order=st.permutations(range(5)),
    above=st.lists(st.sampled_from(["", "# Flight 7", '"Lab, Tuesday', "x and y in the hall", "2024", ",,,"])),
    comment=st.sampled_from(["", "#", "# "]),
    unit=st.sampled_from([("", 1), (" (m)", 1), (" [mm]", 1000), ("(cm)", 100)]),
    start=st.sampled_from([0, 1_700_000_000]),
    case=st.sampled_from([str.lower, str.upper]),
    line_end=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_a_table_reads_the_same_in_any_layout(
    tmp_path_factory, points, separator, order, above, comment, unit, start, case, line_end
):
    titles = ["time", *(axis + unit[0] for axis in "xyz"), "battery"]
    rows = [[f"{start + k / 100:.2f}", *map(str, point), "3.7"] for k, point in enumerate(points)]
    header, *lines = (separator.join(row[k] for k in order) for row in [titles, *rows])
    file = tmp_path_factory.getbasetemp() / "layout.csv"
    file.write_bytes(line_end.join([*above, comment + case(header), *lines]).encode())
    path = nc.read_path(file)
    np.testing.assert_array_equal(path.times, np.arange(len(points)) / 100)
    np.testing.assert_array_equal(path.points, np.array(points) / unit[1])


FRAGMENTS = [*',;\t |"#\n\r\0()[]^.-', "", "t", "x", "x0", "1", "1e400", "9" * 30, "nan", "True", "mm", "é"]


@settings(max_examples=300)
@given(
    sample=st.sampled_from(sorted(SAMPLES.iterdir())),
    edits=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 8), st.sampled_from(FRAGMENTS)), max_size=4),
    options=st.sampled_from([{}, {"smooth": 0.5}, {"columns": {"t": 1, "x1": 2}, "units": {"t": "ms"}}]),
)
@pytest.mark.filterwarnings("ignore:.*looks like an axis")
def test_a_damaged_table_is_read_or_refused(tmp_path_factory, sample, edits, options):
    text, file = sample.read_text(), tmp_path_factory.getbasetemp() / "damaged.csv"
    for place, removed, fragment in edits:
        place %= len(text) + 1
        text = text[:place] + fragment + text[place + removed :]
    file.write_bytes(text.encode())
    try:
        path = nc.read_path(file, **options)
    except nc.InputError as error:
        assert "damaged.csv" in str(error)
    else:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(path))
