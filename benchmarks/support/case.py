import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import ArrayLike

from benchmarks.support.timing import TIMER, Call, copier
from fastdeploy_ops._library import declarations


@dataclass
class Case:
    """A case is one op on one kind of input at one batch size."""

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
    version: str = "2.3"
    # For a sequence of ops: each one's name, and the call of the sequence up to it.
    stages: Mapping[str, Call] = field(default_factory=dict)
    # Keyword arguments. Calls take these sets in turn.
    keywords: Sequence[Mapping[str, Any]] = ()
    # The arguments that a server would not find in L2, since a whole model has run after their last use.
    cold: Sequence[paddle.Tensor] = ()

    def caller(self) -> Call:
        if self.vary_seed:
            seeds = itertools.count()
            arguments = self.arguments[:-1]
            return lambda: self.op(*arguments, next(seeds))
        calls = [partial(self.op, *self.arguments, **keywords) for keywords in self.keywords or [{}]]
        if not self.cold and len(calls) == 1:
            return self.after_reset(calls[0])
        return TIMER.with_cold(calls, self.cold, min(self.bytes_moved, size_of(*self.cold)))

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


def in_order(entry: str, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return a form's arguments. Those that are not given are None, or 0."""
    unused = {"int": 0, "float": 0.0, "bool": False, "str": "", "ignored": host_tensor([0], "int32")}
    return tuple(
        arguments.get(param["name"], None if param["optional"] else unused.get(param["kind"]))
        for param in declarations()[entry]["params"]
    )


def size_of(*tensors: paddle.Tensor) -> int:
    return sum(math.prod(tensor.shape) * tensor.element_size() for tensor in tensors)


def mover(op: Callable[..., Any], variant: str, arguments: tuple[Any, ...], *read: paddle.Tensor) -> Case:
    """The op reads these tensors, and writes as much."""
    return beside_copy(Case(op, variant, arguments, 2 * size_of(*read), cold=read, version="2.6"))


def beside_copy(case: Case) -> Case:
    """The copy moves as many bytes, but finds them in L2."""
    case.rivals["copy"] = copier(case.bytes_moved // 2)
    return case
