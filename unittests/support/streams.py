import contextlib
import ctypes

import paddle


@contextlib.contextmanager
def delayed_stream(seconds):
    """Make a new stream current, whose work starts only after a delay. The delay uses none of our code."""
    stream = paddle.device.Stream()
    paddle.device.synchronize()
    handle = ctypes.c_void_p(stream.stream_base.cuda_stream)
    microseconds = ctypes.c_void_p(int(seconds * 1e6))
    status = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(handle, ctypes.CDLL(None).usleep, microseconds)
    assert status == 0, status
    with paddle.device.stream_guard(stream):
        yield stream
    stream.synchronize()
