import numpy as np
import pytest
import torch

from torch_npu.testing import common_utils, decorator, testcase

case = testcase.TestCase()
NAN, INF = float("nan"), float("inf")


def ones_with(wrong, dtype=torch.float32):
    values = torch.ones(20000, dtype=dtype)
    values[: len(wrong)] = torch.tensor(wrong)
    return values


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (ones_with([5, 5]), ones_with([])),  # one element in 10,000 may be anything
        (torch.tensor([1e6, 1e-9]), [1e6 + 50, 1.00001e-9]),
        (np.float16([1, NAN]), np.float16([1.0009, NAN])),
        (torch.tensor([1.0], dtype=torch.bfloat16), [1.0]),
        ([1.0, 2], (1.00001, 2)),
    ],
)
def test_relatively_equal(x, y):
    case.assertRtolEqual(x, y)


@pytest.mark.parametrize(
    ("x", "y", "text"),
    [
        (ones_with([5, 9, 5]), ones_with([]), r"3 of 20000 .* worst is at \(1,\): 9.0 and 1.0"),
        (ones_with([NAN]), ones_with([]), "nan and 1.0"),
        (ones_with([2], dtype=torch.bfloat16), ones_with([], dtype=torch.bfloat16), "2.0 and 1.0"),
        (np.array([True]), np.array([False]), "True and False"),
        (np.float32([INF]), np.float32([INF]), "result error"),
        (torch.ones(2), torch.ones(1, 2), "shape error"),
        (torch.ones(2), torch.ones(2).half(), "dtype error"),
        (np.complex64([1]), np.complex64([1]), "dtype error"),
        (torch.ones(2), np.ones(2, np.float32), "type error"),
    ],
)
def test_not_relatively_equal(x, y, text):
    with pytest.raises(AssertionError, match=text):
        case.assertRtolEqual(x, y)


def test_equal_looks_inside_containers():
    case.assertEqual({"a": [torch.tensor([1, NAN]).npu(), "b"]}, {"a": (torch.tensor([1.000001, NAN]), "b")})
    case.assertEqual(torch.tensor([INF]), torch.tensor([INF]), allow_inf=True)
    case.assertEqual(torch.tensor(2).npu(), 2.4, prec=0.5)
    case.assertNotEqual(torch.ones(2), torch.tensor([1, 1.1]))


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (ones_with([1.001]), ones_with([]), {}),
        (torch.tensor([INF]), torch.tensor([INF]), {}),
        (torch.tensor([INF]), torch.tensor([-INF]), {"allow_inf": True}),
        (torch.tensor([0], dtype=torch.int8), torch.tensor([5], dtype=torch.int8), {}),
        (torch.ones(1), torch.ones(1).half(), {"exact_dtype": True}),
        (torch.ones(1), torch.ones(1).to_sparse(), {}),
        (NAN, NAN, {}),
        ([1, 2], [1], {}),
        ({"a": 1}, {"b": 1}, {}),
    ],
)
def test_not_equal(x, y, options):
    with pytest.raises(AssertionError):
        case.assertEqual(x, y, **options)


def test_a_plain_910b_key_serves_the_a2_series():
    assert common_utils.SupportedDevices(["Ascend910B"])(lambda self: "ran")(None) == "ran"
    with pytest.raises(testcase.unittest.SkipTest, match="Ascend950"):
        common_utils.SupportedDevices(["Ascend950"])(lambda self: "ran")(None)


def test_one_method_for_each_dtype_and_format():
    @decorator.instantiate_tests
    class Tests:
        @decorator.Dtypes(torch.half, torch.int8)
        @decorator.Formats(29)
        def test_it(self, device, dtype, npu_format):
            return device, dtype, npu_format

    assert [name for name in vars(Tests) if name.startswith("test")] == ["test_it_float16_29", "test_it_int8_29"]
    assert Tests().test_it_int8_29() == ("npu", torch.int8, 29)
