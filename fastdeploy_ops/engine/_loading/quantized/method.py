"""What the methods of quantisation have in common."""

import abc
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops.engine._loading.checkpoint import FLOATS, Weights
from fastdeploy_ops.engine._loading.quantized.matrix import ALL, Block, QuantizedMatrix, blocks_in
from fastdeploy_ops.engine._loading.settings import Settings


class Method(abc.ABC):
    """It refuses unsupported settings as it is made.

    A module's own tensors tell whether it is quantised, and in which of the ways that the settings have.
    So their lists and patterns of modules, which each tool matches by its own rules, need not be read.
    """

    # Some tools give the file of weights a name of their own.
    weights_file: str | None = None

    @abc.abstractmethod
    def holds(self, weights: Weights, module: str) -> bool:
        """Return whether the module is quantised."""

    @abc.abstractmethod
    def read(self, weights: Weights, module: str, shape: tuple[int, int]) -> QuantizedMatrix:
        """Take the tensors of a quantised module, which has these outputs and inputs."""


def group_block(settings: Settings, name: str = "group_size", default: int | None = None) -> Block:
    size = settings.get(name, default)
    if type(size) is not int or not (size > 0 or size == -1):
        settings.refuse(name, "a positive integer, or -1")
    return 1, ALL if size == -1 else size


def stated_block(settings: Settings, name: str, default: list[int] | None = None) -> Block:
    sizes = settings.get(name, default)
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(type(n) is int and n > 0 for n in sizes)):
        settings.refuse(name, "two positive integers")
    return sizes[0], sizes[1]


def take_scales(
    weights: Weights, name: str, shape: tuple[int, int], blocks: Collection[Block], transposed: bool = False
) -> tuple[Block, NDArray[np.float32]]:
    """Return the one of the blocks that the scales' shape stands for, and a scale for each such block."""
    fitting: dict[tuple[int, ...], set[Block]] = {}
    for block in blocks:
        rows, groups = blocks_in(shape, block)
        spellings: list[tuple[int, ...]] = [(groups, rows) if transposed else (rows, groups)]
        spellings += [(rows,)] * (groups == 1) + [()] * (rows == groups == 1)
        for spelling in spellings:
            fitting.setdefault(spelling, set()).add(
                (block[0] if rows > 1 else ALL, block[1] if groups > 1 else ALL)
            )
    stored = weights.take_any(name, FLOATS, sorted(fitting))
    block, *others = sorted(fitting[stored.shape])
    if others:
        stored.refuse(
            f"a shape that tells blocks of {block} from those of {others[0]}", str(list(stored.shape))
        )
    scales = stored.whole().astype(np.float32)
    return block, (scales.T if transposed else scales).reshape(blocks_in(shape, block))


def take_words(weights: Weights, name: str, *shape: int) -> NDArray[np.int32]:
    return weights.take_any(name, ["I32"], [shape]).whole()


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def require_groups_in_order(weights: Weights, name: str, inputs: int, block: Block, setting: str) -> None:
    """The tensor has each input's group."""
    stored = weights.take_any(name, ["I32", "I64"], [(inputs,)])
    if (stored.whole() != np.arange(inputs) // block[1]).any():
        stored.refuse(
            "groups of neighbouring inputs", f"an activation order ({setting}), which is not supported"
        )
