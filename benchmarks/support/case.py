import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import ArrayLike

from benchmarks.support.timing import Call


@dataclass
class Case:
    """One op on one kind of input at one batch size."""

    op: Callable[..., Any]
    variant: str
    arguments: tuple[Any, ...]
    bytes_moved: int = 0
    rivals: dict[str, Call] = field(default_factory=dict)
    capturable: bool = True
    # A sampler's time depends on its draws, so each call gets another seed as its last argument.
    vary_seed: bool = False
    # Restores the state that the op uses up. Its own time is subtracted.
    reset: Call | None = None
    version: Literal["earlier", "2.3", "later"] = "2.3"
    # For a sequence of ops: each one's name, and the call of the sequence up to it.
    stages: Mapping[str, Call] = field(default_factory=dict)
    # Keyword arguments. Calls take these sets in turn.
    keywords: Sequence[Mapping[str, Any]] = ()

    def caller(self) -> Call:
        if self.keywords:
            turns = itertools.cycle(self.keywords)
            return lambda: self.op(*self.arguments, **next(turns))
        if self.vary_seed:
            seeds = itertools.count()
            arguments = self.arguments[:-1]
            return lambda: self.op(*arguments, next(seeds))
        return self.after_reset(partial(self.op, *self.arguments))

    def after_reset(self, call: Call) -> Call:
        reset = self.reset
        return (lambda: (reset(), call())) if reset else call

    @property
    def name(self) -> str:
        return f"{self.op.__name__}, {self.variant}"


def tensor(values: ArrayLike, dtype: str = "int32") -> paddle.Tensor:
    if dtype == "bfloat16":
        return paddle.to_tensor(np.asarray(values).astype(ml_dtypes.bfloat16).view(np.uint16))
    return paddle.to_tensor(np.asarray(values, dtype))


def host_tensor(values: ArrayLike, dtype: str) -> paddle.Tensor:
    return paddle.to_tensor(np.asarray(values, dtype), place=paddle.CPUPlace())


def normal(*shape: int) -> paddle.Tensor:
    return tensor(np.random.default_rng(0).standard_normal(shape, np.float32), "bfloat16")
