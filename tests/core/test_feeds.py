import numpy as np
import pytest

from hotroute import Error
from hotroute.core.feeds import bind_sizes, check_feed
from hotroute.core.sizes import symbol
from hotroute.core.tensors import FLOAT8, TensorSpec

N = symbol("n", 1, 2, 8)
SPECS = [TensorSpec("tokens", np.dtype("int32"), (N,), (0, 9)), TensorSpec("x", np.dtype("float16"), (N, 3))]


def feed(**changes):
    return {"tokens": np.array([0, 9], np.int32), "x": np.ones((2, 3), np.float16), **changes}


def test_right_arrays_are_not_copied():
    given = feed()
    arrays, sizes = check_feed(SPECS, given)
    assert arrays["x"] is given["x"]
    assert sizes == {"n": 2}


def test_casts_within_a_kind_and_makes_contiguous():
    x = np.array([[1, 2], [3, -np.inf], [5, 6]]).T
    arrays, _ = check_feed(SPECS, feed(tokens=[3, 4], x=x))
    assert [array.dtype for array in arrays.values()] == [np.int32, np.float16]
    assert arrays["x"].flags.c_contiguous
    np.testing.assert_array_equal(arrays["x"], x)


@pytest.mark.parametrize("dtype", ["float64", ">f4", "bfloat16", "int32", ">i8", "uint64", "bool"])
def test_an_exact_cast_may_change_the_kind(dtype):
    arrays, _ = check_feed(SPECS, {"tokens": np.array([0, 1]).astype(dtype), "x": np.eye(2, 3).astype(dtype)})
    assert [array.dtype for array in arrays.values()] == [np.int32, np.float16]
    assert [array.tolist() for array in arrays.values()] == [[0, 1], [[1, 0, 0], [0, 1, 0]]]


def test_a_scalar_keeps_rank_zero():
    assert check_feed([TensorSpec("s", np.dtype("float32"), ())], {"s": 2.0})[0]["s"].shape == ()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"x": 0}, "Missing input 'tokens'"),
        ({"x": 0, "token": 0}, "did you mean 'tokens'"),
        (np.ones(3), "must be a dict"),
        (feed(x=np.ones(6)), "'x'.*rank 2"),
        (feed(x=np.ones((2, 4))), "'x'.*axis 1 must be 3"),
        (feed(tokens=[0] * 9), r"'tokens'.*axis 0 \(n\).*1 to 8"),
        (feed(tokens=[0] * 3), "'x' is 2.*'tokens' is 3"),
        (feed(tokens=[0, 10]), "'tokens' holds the index 10"),
        (feed(tokens=[0, 2**32]), "4294967296, which does not fit"),
        (feed(tokens=[0.0, 1.5]), "type float64, but must be int32, and it holds 1.5"),
        (feed(tokens=[0.0, np.nan]), "holds nan"),
        (feed(tokens=[0.0, np.inf]), "holds inf"),
        (feed(tokens=[0.0, 2.0**40]), "does not fit"),
        (feed(tokens=[0.0, 10.0]), "holds the index 10"),
        (feed(tokens=np.array([0, 2049], np.float16)), "holds 2048, which is not exactly"),
        (feed(x=np.ones((2, 3), np.uint8)), "type uint8, but must be float16; pixels"),
        (feed(x=np.full((2, 3), 2049, np.int32)), "cannot hold its 2049 exactly"),
        (feed(x=np.full((2, 3), -(2**31), np.int32)), "cannot hold its -2147483648"),
        (feed(x=np.ones((2, 3), complex)), "type complex128"),
        (feed(x=np.full((2, 3), 7e4)), "70000, which overflows"),
        (feed(x=[[1.0], [1.0, 2.0]]), "'x' is not an array"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(Error, match=message):
        check_feed(SPECS, given)


def test_sizes_from_shapes_alone():
    assert bind_sizes(SPECS, {"tokens": (8,), "x": (8, 3)}) == {"n": 8}


@pytest.mark.parametrize("value", [1000, -np.inf])
def test_a_float8_input_does_not_overflow_to_nan(value):
    specs = [TensorSpec("x", FLOAT8, (2,))]
    kept = check_feed(specs, {"x": np.float32([448, np.nan])})[0]["x"]
    np.testing.assert_array_equal(kept.astype(np.float32), [448, np.nan])
    with pytest.raises(Error, match=f"holds {value}, which overflows"):
        check_feed(specs, {"x": np.float32([1, value])})
