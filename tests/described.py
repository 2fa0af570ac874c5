"""Make a job plan for hardware that this machine need not have. It then runs that plan on the devices at hand."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from tapetrain.base.hardware import Gpu, Hardware

GB = 2**30
CPU = Hardware(None, 2, 24 * GB)
H100 = Hardware(Gpu("NVIDIA H100", 78 * GB, (9, 0)), 16, 128 * GB)
T4 = Hardware(Gpu("Tesla T4", 14 * GB, (7, 5)), 4, 16 * GB)


@contextmanager
def planning_for(hardware, compiling_is_free=False):
    """`compiling_is_free` gives a tiny job the plan of a long one."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch("tapetrain.training.devices.find_hardware", lambda: hardware))
        if compiling_is_free:
            stack.enter_context(mock.patch("tapetrain.training.execution._seconds_to_compile", lambda _: 0))
        yield


def long_job_on_a_gpu():
    return planning_for(H100, compiling_is_free=True)
