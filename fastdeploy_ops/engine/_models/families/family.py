"""What tells the families of decoder-only transformers apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fastdeploy_ops.engine._loading.settings import Settings


class Biases(NamedTuple):
    qkv: bool = False
    output: bool = False
    mlp: bool = False
    head: bool = False


@dataclass(frozen=True)
class Mixture:
    """The experts that some layers have in place of one MLP.

    Attributes:
        width: The width of one expert's MLP.
        normalizes: A token's weights are divided by their sum.
        shared_width: The width of an MLP that all tokens go through as well, or 0.
    """

    layers: frozenset[int]
    experts: int
    top_k: int
    width: int
    normalizes: bool
    shared_width: int = 0


@dataclass(frozen=True)
class Family:
    """A family of checkpoints, as Transformers reads them.

    Attributes:
        architecture: Transformers' class for it.
        biases: Reads which projections have one.
        norms_heads: Each query and key head is normalised before RoPE.
        interleaves_rope: A pair is channels 2j and 2j + 1.
        ignores_layer_types: A sliding window applies to all layers, whatever `layer_types` says.
        mixture: Reads the experts' settings.
    """

    architecture: str
    biases: Callable[[Settings], Biases]
    norms_heads: bool = False
    interleaves_rope: bool = False
    ignores_layer_types: bool = False
    mixture: Callable[[Settings], Mixture | None] = lambda _: None


def read_top_k(config: Settings, name: str, experts: int) -> int:
    top_k = config.count(name)
    return top_k if top_k <= experts else config.refuse(name, f"at most the {experts} experts")
