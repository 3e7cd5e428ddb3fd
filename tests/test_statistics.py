import numpy as np
from handmade import sweep_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import neurocoord_jax as nc
from neurocoord_jax.analysis import statistics


@given(st.integers(0, 200), st.integers(1, 200))
def test_the_share_interval_is_scipys(count, others):
    truth = stats.binomtest(count, count + others).proportion_ci()
    np.testing.assert_allclose(statistics.share_interval(count, count + others), truth, atol=1e-9)


@given(st.integers(6, 300))
def test_quantiles_and_the_medians_interval_are_numpys_and_scipys(count):
    values = np.random.default_rng(count).normal(size=count)
    np.testing.assert_allclose(statistics.quantiles(values), np.quantile(values, statistics.QUANTILES), atol=1e-12)
    np.testing.assert_allclose(statistics.median_interval(values), stats.quantile_test(values).confidence_interval())


def test_unsettled_runs_count_in_quantiles():
    assert statistics.quantiles(np.array([1, 2, 3, np.inf, np.inf]), [0.25, 0.5, 0.6, 1]) == [
        2,
        3,
        np.inf,
        np.inf,
    ]


def test_unfinished_runs_are_counted_and_never_averaged():
    first, second = sweep_of([0, 0, 0, 1, 2], [1, 2, 9, 0, 0]), sweep_of([0, 1, 0, 0, 1], [4, 0, 10, 7, 0])
    summary = nc.Comparison({"a": first, "b": second}).summary()
    a, pair = summary["policies"]["a"], summary["paired"]["b"]
    assert (a["ok"], a["diverged"], a["step_limit"], a["bounded_share"]) == (3, 1, 1, 0.6)
    assert a["median"]["peak_input"] == 2
    assert (pair["instances"], pair["only_this"], pair["only_baseline"]) == (2, 1, 1)
    assert pair["differences"]["error_integral"]["median"] == 2


def test_training_seeds_are_listed_side_by_side():
    first, second = sweep_of([0, 0, 1], [1, 3, 0]), sweep_of([0, 1, 1], [5, 0, 0])
    spread = nc.across_seeds([nc.Comparison({"a": first}), nc.Comparison({"a": second})])["a"]
    assert spread["bounded_share"] == [2 / 3, 1 / 3] and spread["peak_input"] == [2, 5]
