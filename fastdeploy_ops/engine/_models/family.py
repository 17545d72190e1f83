"""What tells the families of decoder-only transformers apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastdeploy_ops.engine._settings import Settings


class Biases(NamedTuple):
    qkv: bool = False
    output: bool = False
    mlp: bool = False


@dataclass(frozen=True)
class Family:
    """A family of checkpoints, as Transformers reads them.

    Attributes:
        architecture: The only class that config.json may name.
        biases: Reads which projections have one.
        defaults: Settings that differ from Llama's when config.json leaves them out.
        norms_heads: Each query and key head is normalised before RoPE.
        interleaves_rope: A pair is channels 2j and 2j + 1.
    """

    architecture: str
    biases: Callable[[Settings], Biases]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    norms_heads: bool = False
    interleaves_rope: bool = False
