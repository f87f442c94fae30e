import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunewell.selector.features import Detail, Encoding, feature_of
from tunewell.selector.fields import columns_of, flatten


def test_a_template_is_split_into_its_arguments():
    assert flatten({"k": "Gemm<256, Tile<4, 8>, Default> + 2"}) == {
        "k": "Gemm",
        "k.Gemm<0>": 256.0,
        "k.Gemm<1>": "Tile",
        "k.Gemm<1>.Tile<0>": 4.0,
        "k.Gemm<1>.Tile<1>": 8.0,
        "k.Gemm<2>": "Default",
        "k.Gemm<>": 2.0,
    }


@pytest.mark.parametrize(
    ("value", "spelling"),
    [
        (64, " 64 "),
        (64, 64.0),
        (64, np.int32(64)),
        (0.5, "5e-1"),
        (True, "true"),
        (True, np.True_),
        (None, "None"),
        ([64, 32], (64, 32)),
        ([64, 32], "[64, 32]"),
        ([64], "(64,)"),
        ("row major", "row\tmajor "),
        ("Gemm<1,2>", "Gemm< 1, 2 >"),
    ],
)
def test_spellings_of_one_value_are_the_same(value, spelling):
    assert flatten({"x": value}) == flatten({"X": spelling})


def test_true_is_not_one():
    assert len(columns_of([{"x": True}, {"x": 1}])["x"].used()) == 2


@pytest.mark.parametrize("text", ["a<b", "a>b", "<1>x", "f(((1)"])
def test_unbalanced_text_is_one_category(text):
    assert flatten({"x": text}) == {"x": text}


def test_deep_and_long_values_stay_few_fields():
    assert len(flatten({"x": "a<" * 5000 + ">" * 5000, "y": list(range(5000)), "z": 10**400})) < 10


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("ab1<>[], ", max_size=10)
records = st.lists(
    st.dictionaries(st.sampled_from("abA"), scalars | st.lists(scalars, max_size=2)), min_size=1
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(records)
@pytest.mark.filterwarnings("error")
def test_training_and_inference_encode_alike(records):
    columns = columns_of(records)
    detail = Detail(knots=3, common=2, support=1)
    encoding = Encoding([feature_of(name, each, detail) for name, each in columns.items() if each.varies])
    one_by_one = encoding.inputs(encoding.raw(list(map(flatten, records))))
    np.testing.assert_array_equal(one_by_one, encoding.inputs(encoding.raw_of_columns(columns, len(records))))
    assert one_by_one.shape == (len(records), encoding.width)
    assert np.isfinite(one_by_one).all()
