import pyarrow as pa
import pytest
from input_files import assert_rejected

from pytest_leakage import Predictions
from pytest_leakage.errors import UsageError


def read_predictions(directory, text):
    (directory / "p.csv").write_text(text, encoding="utf-8")
    return Predictions.from_table(directory / "p.csv")


@pytest.mark.parametrize("literal", ["1.0", "1.00", "1.000000e+00", "1E+00", "TRUE", "\uff11"])
def test_equivalent_number_formats_are_one_class(tmp_path, literal):
    predictions = read_predictions(
        tmp_path, f"truth,predicted,race\n{literal},1,x\n01,{literal},y\n1e0,1.2e+01,y\nTotal,2,"
    )
    assert (predictions.truth, predictions.predicted) == (("1", "01", "1e0"), ("1", "1", "12"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("truth,predicted,race\n", "no rows"),
        ("truth,guess,race\n1,1,x", "truth and predicted"),
        ("file,truth,predicted\na.jpg,1,1", "a column for an attribute"),
        ("truth,predicted,race\n1,9.1e-01,x", "holds scores"),
    ],
)
def test_invalid_predictions_table_is_rejected(tmp_path, text, message):
    assert_rejected(read_predictions, tmp_path, text, match=message, private="p.csv")


def test_predictions_rejects_a_non_iterable_table_as_truth():
    with pytest.raises(UsageError, match="truth must be a sequence with one class per item"):
        Predictions(pa.table({"truth": [1, 0]}), [1, 0], {"race": ["x", "y"]})
