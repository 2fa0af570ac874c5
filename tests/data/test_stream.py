import ctypes

import numpy as np
import pytest

import tapetrain
from support import save, table, trained


class MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped_bytes", ctypes.c_size_t), ("after", ctypes.c_size_t * 5)]


def mapped_bytes():
    """What glibc has taken from the kernel block by block, and will hand back as soon as it is freed."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc 2.33")
    mallinfo.restype = MallocInfo
    return mallinfo().mapped_bytes


READERS = {"dataset": lambda path: list(tapetrain.dataset(path)), "job": lambda path: trained(data=path, epochs=1)}


@pytest.mark.parametrize("reader", READERS)
def test_a_generator_leaves_large_buffers_on_the_heap(reader):
    READERS[reader](save("a.npz", **table()))
    before = mapped_bytes()
    buffers = [np.empty(24 * 2**20, np.uint8) for _ in range(40)]  # More than the heap has free. Never touched.
    assert mapped_bytes() - before < buffers[0].nbytes


def test_a_dataset_has_no_autotuner_to_wait_for_at_the_end_of_an_epoch():
    assert tapetrain.dataset(save("a.npz", **table())).options().autotune.enabled is False
