"""One request as presses see it: its slot of a cache, and what is known of the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
from numpy.typing import ArrayLike, NDArray
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._paddle_kernels import has_paddle_kernels
from fastdeploy_ops.cache import PagedCache
from fastdeploy_ops.cache._blocks import Ints


class Inputs(NamedTuple):
    """What a layer's attention was given for its newest tokens, a row for each, before RoPE."""

    q: Tensor | None = None
    k: Tensor | None = None
    hidden: Tensor | None = None

    @property
    def rows(self) -> int:
        return next((part.shape[0] for part in self if part is not None), 0)

    def part(self, start: int, end: int) -> "Inputs":
        return Inputs(*(None if part is None else part[start:end] for part in self))


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Give what your presses need. One that lacks something names it.

    Attributes:
        frequencies: RoPE's inverse frequencies, one for each pair of channels.
        rope_gain: The factor of the cos and sin tables, as under YaRN.
        output_weights: Each layer's output projection, [query heads * head size, width].
        name: Calibration files made for another name are refused.
        fingerprint: So are those made for other weights, if both sides have one.
    """

    frequencies: ArrayLike | None = None
    rope_gain: float = 1.0
    interleaved: bool = False
    output_weights: Sequence[Tensor] | None = None
    name: str | None = None
    fingerprint: str | None = None


Observer = Callable[[int, Inputs], None]


class Replay(Protocol):
    """Further forward passes over a request's cache, at the positions after its last token."""

    @property
    def tokens(self) -> Sequence[int]:
        """The cached context."""

    @property
    def opening(self) -> int:
        """How many of them are the chat template's, before the user's text."""

    def as_request(self, before: str, quoted: Sequence[int]) -> list[int]:
        """The tokens of some text, the quoted ones, and the template's suffix."""

    def probe(self, tokens: Sequence[int], observe: Observer) -> None:
        """Run the tokens. Each layer drops their keys and values, and then shows their inputs."""

    def append(self, embeddings: NDArray[np.float32], adapter: Mapping[str, NDArray[np.float32]]) -> None:
        """Run the embeddings under a LoRA adapter, and keep their keys and values."""


@dataclass
class History:
    """Where a layer's cached tokens came from. None means that they are all there, as they came."""

    fed: int = 0
    rows: Ints | None = None  # Each token's row in the prefill, [KV heads, tokens].
    positions: Ints | None = None


@dataclass
class Context:
    """Make one for each request, and pass it to every call of `Press.compress` for that request.

    Attributes:
        seed: Of the random presses.
        position_shift: Add it to the positions of later tokens. Only KeyRerotation and RestoreKV set it.
    """

    cache: PagedCache
    slot: int
    model: ModelInfo = field(default_factory=ModelInfo)
    seed: int = 0
    replay: Replay | None = None
    position_shift: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        for name, kind in (("cache", PagedCache), ("model", ModelInfo)):
            if not isinstance(getattr(self, name), kind):
                refuse("Context", name, f"a {kind.__name__}", getattr(self, name), TypeError)
        checked_integer("Context", "seed", self.seed, -(2**63), 2**64 - 1)
        self.layers, self.kv_heads = self.cache.lengths(self.slot).shape
        pool = self.cache.arguments(0, self.slot)["key_cache"]
        self.head_size: int = pool.shape[2]
        self.dtype = pool.dtype
        self.place = pool.place
        self._histories = [History() for _ in range(self.layers)]
        self._notes: dict[int, dict[Any, Any]] = {}

    def notes_of(self, press: object) -> dict[Any, Any]:
        """What a press remembers about this request."""
        return self._notes.setdefault(id(press), {})

    def _require_paddle_kernels(self, caller: str) -> None:
        device = f"gpu:{self.place.gpu_device_id()}" if self.place.is_gpu_place() else "cpu"
        if not has_paddle_kernels(device):
            raise ValueError(
                f"{caller}: expected a device that Paddle {paddle.__version__} has its own kernels for, got "
                f"{device}. Use the CPU, another Paddle, or a press that needs only this package's kernels."
            )

    def tensor(self, values: ArrayLike, dtype: str = "float32") -> Tensor:
        """The values, beside the cache."""
        return paddle.to_tensor(np.ascontiguousarray(values, dtype), place=self.place)

    def angles(self, positions: ArrayLike) -> NDArray[np.float32]:
        """[positions, pairs]. They are rounded to float32, as they were in training."""
        if self.model.frequencies is None:
            refuse("ModelInfo", "frequencies", "RoPE's, since the press rotates queries or keys", None)
        return np.outer(np.asarray(positions, np.float32), np.asarray(self.model.frequencies, np.float32))

    def rotate(self, heads: Tensor, positions: Ints, gain: float | None = None) -> Tensor:
        """Apply RoPE to [tokens, heads * head size]."""
        first = int(positions.min(initial=2**62))
        gain = self.model.rope_gain if gain is None else gain
        angles = self.angles(np.arange(first, positions.max(initial=first) + 1))
        tables = self.tensor(np.cos(angles) * gain), self.tensor(np.sin(angles) * gain)
        rows = self.tensor(positions - first, "int64")
        return ops.apply_rope(heads, rows, *tables, self.head_size, interleaved=self.model.interleaved)
