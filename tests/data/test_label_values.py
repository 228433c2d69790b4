import datetime

import numpy as np
import pytest
from input_files import assert_rejected

from pytest_leakage import ProbeSet
from pytest_leakage.data.labels import find_name, list_groups, normalize_labels, resolve_attribute


def normalize_column(values):
    return normalize_labels({"a": values}, len(values))["a"]


@pytest.mark.parametrize(
    "spellings",
    [
        ["Black", "black ", "BLACK", "Black\0", "\u200bBlack", b"Black"],
        ["Latino_Hispanic", "Latino Hispanic", "latino\u00a0 hispanic"],
        ["M\u00e9tis", "Me\u0301tis"],
        ["3-9", "3\u20139"],
        ["3", "3.0", 3, 3.0, np.int8(3)],
    ],
)
def test_spellings_of_a_group_merge_into_the_most_frequent(spellings):
    assert set(normalize_column([*spellings, spellings[0]])) == {spellings[0]}


def test_distinct_groups_are_not_merged():
    names = ["NA", "None", "null", "N/A", "-1", "1", "1.5", "01", "70", "70+", "<script>", "=1+1"]
    assert normalize_column(names) == tuple(names)


def test_identities_are_not_normalized():
    timestamps = [datetime.datetime(2024, 1, 1, hour) for hour in (1, 2)]
    identities = ["007", "7", "7.0", "Li", "li", b"\xfe", b"\xff", *timestamps]
    probe_set = ProbeSet(range(9), {"race": ["x"] * 9}, identity=identities)
    assert len(set(probe_set.identity)) == 9


def test_missing_values_become_none_and_are_excluded_from_samples():
    missing_values = [
        "",
        " ",
        None,
        float("nan"),
        np.float32("nan"),
        "nan",
        np.datetime64("NaT", "s"),
    ]
    assert set(normalize_column(missing_values)) == {None}
    probe_set = ProbeSet(range(9), {"race": ["x", "y", *missing_values]}).balanced("race")
    assert set(probe_set.items) == {0, 1}
    assert "7 have no race" in probe_set.source.notes[-1]


@pytest.mark.parametrize("date", ["03-Sep", "Oct-19", "9-Mar", "03. Sep", "3/9/2024", "2019-10-01"])
def test_dates_mixed_with_ranges_are_rejected(date):
    labels = {"age": normalize_column([date, "20-29", "more than 70"])}
    assert_rejected(resolve_attribute, labels, "age", match="spreadsheet", private=date)


def test_list_groups_uses_natural_sort_order():
    ranges = ["0-2", "3-9", "10-19", "more than 70"]
    assert (
        list_groups(resolve_attribute({"age": normalize_column(ranges[::-1])}, None)[1]) == ranges
    )


@pytest.mark.parametrize(
    "values",
    [list(range(18, 60)) * 9, [f"id{n}" for n in range(60)], [f"id{n}" for n in range(101)] * 9],
)
def test_non_categorical_attribute_error_suggests_regroup(values):
    assert_rejected(
        resolve_attribute, {"age": normalize_column(values)}, "age", match="regroup('age', lambda"
    )


def test_ten_numeric_values_are_categorical():
    assert (
        len(list_groups(resolve_attribute({"tone": normalize_column(range(10))}, "Tone")[1])) == 10
    )


def test_intersection_is_missing_if_any_attribute_is_missing():
    labels = {"race": ("x", "y", None), "sex": ("f", None, "m")}
    expected = ("race \u00d7 sex", ("x \u00d7 f", None, None))
    assert resolve_attribute(labels, ("race", "sex")) == expected
    assert_rejected(resolve_attribute, labels, None, match="Choose from: race, sex")
    assert_rejected(resolve_attribute, labels, "rce", match="Did you mean 'race'")


@pytest.mark.parametrize("values", ["xy", {"x", "y"}, {0: "x", 1: "y"}, 7, np.array("x")])
def test_unordered_labels_are_rejected(values):
    assert_rejected(ProbeSet, [0, 1], {"race": values}, match="one value per item")


def test_find_name_hides_candidates_only_if_is_private():
    arguments = "Ane", ["Anne", "Bob"], "group"
    assert_rejected(find_name, *arguments, match="there is no group 'Ane'. Did you mean 'Anne'?")
    assert_rejected(find_name, *arguments, is_private=True, match="no group 'Ane'", private="Anne")
