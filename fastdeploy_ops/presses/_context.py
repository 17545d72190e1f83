"""One request as presses see it: its slot of a cache, and what is known of the model."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import paddle
from numpy.typing import ArrayLike, DTypeLike, NDArray
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._ops import internal
from fastdeploy_ops.cache import PagedCache
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses._history import History, Inputs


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


def press_seed(seed: int, tokens: list[int]) -> int:
    """Requests differ from each other, and each repeats itself."""
    return int.from_bytes(hashlib.sha256(repr((seed, tokens)).encode()).digest()[:8], "little")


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
class Context:
    """Make one for each request, and pass it to every call of `Press.compress` for that request.

    Attributes:
        seed: Of the random presses.
        prompt_tokens: The whole prefill's, which tell its last chunk. A blockwise ratio needs them.
        question_tokens: How many of those, at the end, are the question. Only Finch needs them.
        position_shift: Add it to the positions of later tokens. KeyRerotation, Finch and RestoreKV set it.
    """

    cache: PagedCache
    slot: int
    model: ModelInfo = field(default_factory=ModelInfo)
    seed: int = 0
    replay: Replay | None = None
    prompt_tokens: int | None = field(default=None, kw_only=True)
    question_tokens: int = field(default=0, kw_only=True)
    position_shift: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        for name, kind in (("cache", PagedCache), ("model", ModelInfo)):
            if not isinstance(getattr(self, name), kind):
                refuse("Context", name, f"a {kind.__name__}", getattr(self, name), TypeError)
        self.seed = checked_integer("Context", "seed", self.seed, -(2**63), 2**64 - 1)
        self.question_tokens = checked_integer("Context", "question_tokens", self.question_tokens, 0)
        if self.prompt_tokens is not None:
            self.prompt_tokens = checked_integer("Context", "prompt_tokens", self.prompt_tokens, 1)
        self.cache._checked_slot("lengths", "slot", self.slot)
        pool = self.cache._plain
        self.layers, self.kv_heads = pool.ledger.heads_shape
        self.head_size: int = pool.tensors[0].shape[2]
        self.dtype = pool.tensors[0].dtype
        self.place = pool.place
        self._constant, self._is_on_gpu = pool.constant, pool.place.is_gpu_place()
        self._histories = [History() for _ in range(self.layers)]
        self._notes: dict[int, dict[Any, Any]] = {}
        self._rope: tuple[object, tuple[Tensor, ...]] = None, ()
        # Flags that a selection sets if a head has only NaN, and this request's place among them.
        self._unscored: list[tuple[Tensor, int]] = []

    def notes_of(self, press: object) -> dict[Any, Any]:
        """What a press remembers about this request."""
        return self._notes.setdefault(id(press), {})

    def kept_tokens(self) -> NDArray[np.bool_]:
        """[layers, KV heads, the prefill's tokens]: True for those that stayed. Ask before the next step."""
        kept = np.zeros((self.layers, self.kv_heads, max(history.fed for history in self._histories)), bool)
        for marks, history, lengths in zip(kept, self._histories, self.cache.lengths(self.slot), strict=True):
            for head_marks, rows, count in zip(
                marks, history.rows(lengths, self.place).numpy(), lengths, strict=True
            ):
                head_marks[rows[:count][rows[:count] < len(head_marks)]] = True
        return kept

    def tensor(self, values: ArrayLike, dtype: str = "float32") -> Tensor:
        """The values, beside the cache."""
        return paddle.to_tensor(np.ascontiguousarray(values, dtype), place=self.place)

    def angles(self, positions: ArrayLike) -> NDArray[np.float32]:
        """[positions, pairs]. They are rounded to float32, as they were in training."""
        return np.outer(np.asarray(positions, np.float32), self._frequencies)

    def rotate(self, heads: Tensor, positions: Ints, gain: float | None = None) -> Tensor:
        """Apply RoPE to [tokens, heads * head size]."""
        first = int(positions.min(initial=2**62))
        tables = self._tables(first, int(positions.max(initial=first)) + 1 - first, gain)
        return self._turned(heads, self.tensor(positions - first, "int64"), *tables)

    def _array(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> Array:
        """For a few numbers that nothing writes."""
        return Array.of(self._constant(np.asarray(values, dtype)))

    def _places(self, count: int) -> Array:
        return Array.arange(count, self.place)

    @property
    def _frequencies(self) -> NDArray[np.float32]:
        if self.model.frequencies is None:
            refuse("ModelInfo", "frequencies", "RoPE's, since the press rotates queries or keys", None)
        if (known := self.notes_of(self).get("frequencies")) is None:
            known = self.notes_of(self)["frequencies"] = np.asarray(self.model.frequencies, np.float32)
        return known

    def _rotated_from(self, first: int, heads: Tensor) -> Tensor:
        """RoPE at consecutive positions, which are mostly those of the layer before."""
        if (key := (first, count := heads.shape[0])) != self._rope[0]:
            self._rope = key, (self._places(count).copy(paddle.int64).tensor(), *self._tables(first, count))
        return self._turned(heads, *self._rope[1])

    def _tables(
        self, first: int, count: int, gain: float | None = None, sign: int = 1
    ) -> tuple[Tensor, Tensor]:
        frequencies = self._constant(sign * self._frequencies)
        gain = self.model.rope_gain if gain is None else gain
        cos, sin = internal.rope_tables(frequencies, first, count, gain)
        return cos, sin

    def _turned(self, heads: Tensor, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return ops.apply_rope(heads, rows, cos, sin, self.head_size, interleaved=self.model.interleaved)

    def _report_unscored(self, caller: str) -> None:
        """It waits for the device."""
        flags, self._unscored = self._unscored, []
        if any(tensor.numpy()[index] for tensor, index in flags):
            warnings.warn(
                f"{caller}: expected scores that are numbers, got only NaN for a head of slot {self.slot}. "
                "Its tokens were kept or evicted without regard to their worth.",
                RuntimeWarning,
                stacklevel=4,
            )
