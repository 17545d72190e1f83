"""Exits with 0 if Paddle can run a static program of its own ops on the device that is named."""

import sys

import numpy.random  # noqa: F401  It must load before Paddle 2.6.2.
import paddle

paddle.set_device(sys.argv[1])
doubled = paddle.jit.to_static(lambda x: x * 2, full_graph=True)(paddle.to_tensor([3.0, 5.0]))
sys.exit(doubled.tolist() != [6, 10])
