import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from tests.findings import found, reporting
from tests.tensors import npu


@pytest.mark.parametrize(("lengths", "difference_count"), [([3, 1], 1), ([3, 3], 0)])
def test_dropped_padding_is_reported(lengths, difference_count):
    with reporting() as report:
        packed = pack_padded_sequence(npu(3, 2, 4), torch.tensor(lengths))
    assert packed.data.shape == (sum(lengths), 4)
    assert len(found(report, "difference")) == difference_count
