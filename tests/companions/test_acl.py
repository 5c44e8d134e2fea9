import pytest
import torch

import acl


def test_devices_and_memory():
    assert acl.get_soc_name() == torch.npu.get_device_name()
    assert acl.rt.get_device_count() == (2, 0)
    assert acl.rt.get_mem_info(1) == (*torch.npu.mem_get_info(), 0)
    with pytest.raises(AttributeError, match=r"acl\.rt\.malloc is not emulated"):
        acl.rt.malloc(8, 0)


def test_memcpy_copies_and_refuses_what_does_not_fit():
    source, target = torch.arange(4, dtype=torch.int32, device="npu"), torch.zeros(4, dtype=torch.int32)
    for room, address, count in ((8, source.data_ptr(), 16), (16, 8, 16), (16, -1, 16), (16, source.data_ptr(), -1)):
        assert acl.rt.memcpy(target.data_ptr(), room, address, count, 2) == 100000
    assert not target.any()
    assert acl.rt.memcpy(target.data_ptr(), 16, source.data_ptr(), 12, 2) == 0
    assert target.tolist() == [0, 1, 2, 0]
