import pytest


@pytest.mark.assert_leakage_below(keep_rate_gap=0.05, min_keep_rate=0.9)
def test_detector_keep_rate_is_similar_across_groups():
    """The marker is the assertion."""


@pytest.mark.xfail(reason="known failure: the embeddings leak the group")
@pytest.mark.assert_leakage_below(auc=0.65)
def test_embeddings_do_not_leak_the_group():
    """Remove xfail to see the output of a failed gate."""


@pytest.mark.skipif("config.option.fairface", reason="the baseline is of the drawn faces")
@pytest.mark.assert_leakage_below(auc_increase=0.01, keep_rate_decrease=0.01)
def test_pipeline_is_no_worse_than_the_baseline():
    """Holds the known failure at the figures in leakage-baseline.json.

    To accept a change, run pytest --leakage-update-baseline and commit that file.
    """
