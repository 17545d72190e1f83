"""What all presses share, and the base of those that keep each head's best tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context, Inputs
from fastdeploy_ops.presses._layer import Layer, padded


class Room(NamedTuple):
    """The most tokens that a press adds to each head: for one layer at a time, and for good."""

    passing: int = 0
    staying: int = 0


class Press:
    """Decides what a request's cache discards. It keeps no request's state, so one serves many."""

    # Whether it acts on the calls after the prefill.
    _watches_steps: ClassVar[bool] = False
    # Whether it reads the query, the exact key or the hidden state of every cached token.
    _reads_every_input: ClassVar[bool] = False
    # Whether it computes with Paddle's own kernels, and not only with this package's.
    _uses_paddle_kernels: ClassVar[bool] = False

    def compress(
        self,
        context: Context,
        layer: int,
        q: Tensor | None = None,
        k: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> None:
        """Act on a layer after its attention. The first call for a layer is its prefill.

        Args:
            q: The new tokens' query heads side by side, before RoPE, as `PagedCache.attend` takes them.
            k: Their KV heads.
            hidden: The attention block's input, after its norm.
        """
        caller = f"{type(self).__name__}.compress"
        if not isinstance(context, Context):
            refuse(caller, "context", "a presses.Context", context, TypeError)
        layer = checked_integer(caller, "layer", layer, 0, context.layers - 1)
        inputs = _checked_inputs(caller, context, Inputs(q, k, hidden))
        history = context._histories[layer]
        if history.fed:
            history.fed += inputs.rows or 1
            self._after_step(Layer(context, layer, inputs, is_prefill=False))
        elif tokens := int(context.cache.lengths(context.slot)[layer].max()):
            if inputs.rows > tokens or (inputs.rows < tokens and self._any("_reads_every_input")):
                refuse(caller, "q", f"a row for each of the {tokens} tokens in q, k and hidden", inputs.rows)
            self.check_request(context, tokens)
            history.fed = tokens
            self._after_prefill(Layer(context, layer, inputs))

    def finish(self, context: Context) -> None:
        """Call it after the prefill's last layer. Presses with one budget for the whole model evict here."""

    def check_request(self, context: Context, tokens: int) -> None:
        """Raise if the press cannot act on this many tokens, or on this model. It changes nothing."""
        for press in self._walk():
            if press._uses_paddle_kernels:
                context._require_paddle_kernels(type(press).__name__)
        self._check(context, tokens)

    def extra_room(self, tokens: int) -> Room:
        """What the cache must have free beside a context of this length."""
        return Room(
            *np.max([Room(), *(press.extra_room(tokens) for press in self._inner())], axis=0).tolist()
        )

    @property
    def acts_while_decoding(self) -> bool:
        """Whether `compress` must also be called in the steps after the prefill."""
        return self._any("_watches_steps")

    def _after_prefill(self, layer: Layer) -> None:
        pass

    def _after_step(self, layer: Layer) -> None:
        pass

    def _check(self, context: Context, tokens: int) -> None:
        """Refuse a context of this length, or this model."""
        for press in self._inner():
            press._check(context, tokens)

    def _inner(self) -> Sequence["Press"]:
        return ()

    def _walk(self) -> Iterator["Press"]:
        yield self
        for press in self._inner():
            yield from press._walk()

    def _any(self, trait: str) -> bool:
        return any(getattr(press, trait) for press in self._walk())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, settings.checked(self, name, value))


@dataclass
class RatioPress(Press):
    """Removes the share `compression_ratio` of the tokens, or keeps `token_budget` for each head.

    Setting either one later clears the other.
    """

    compression_ratio: float = settings.ratio()
    token_budget: int | None = settings.integer(None, 1, keyword=True)

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name not in vars(self)
        if name == "token_budget" and is_new and value is not None and self.compression_ratio:
            refuse(type(self).__name__, name, "None, since 'compression_ratio' is set", value)
        super().__setattr__(name, value)
        if name == "compression_ratio" and not is_new:
            vars(self)["token_budget"] = None
        elif name == "token_budget" and value is not None:
            vars(self)["compression_ratio"] = 0.0

    def _ratio_of(self, tokens: int) -> float:
        return max(1 - self.token_budget / max(tokens, 1), 0) if self.token_budget else self.compression_ratio

    def _kept_of(self, tokens: Ints) -> Ints:
        kept = self.token_budget or np.maximum((tokens * (1 - self.compression_ratio)).astype(np.int64), 1)
        return np.minimum(kept, tokens)


@dataclass
class ScorerPress(RatioPress):
    """Each head keeps its best tokens. A subclass implements `score`."""

    def score(self, layer: Layer) -> Tensor:
        """Return [KV heads, tokens], as a tensor or an array. Higher means keep."""
        raise NotImplementedError(f"{type(self).__name__} must implement score(layer)")

    @property
    def _shortest(self) -> tuple[int, str]:
        """How many tokens are too few to score, and the parameter that says so."""
        return 0, ""

    def _check(self, context: Context, tokens: int) -> None:
        if self._ratio_of(tokens):
            self._check_scoring(context, tokens)

    def _check_scoring(self, context: Context, tokens: int) -> None:
        too_few, name = self._shortest
        if tokens <= too_few:
            refuse(type(self).__name__, name, f"fewer than the context's {tokens} tokens", too_few)

    def _after_prefill(self, layer: Layer) -> None:
        if self._ratio_of(layer.length):
            layer.evict(layer.best(self._scores(layer), self._counts(layer)))

    def _counts(self, layer: Layer) -> Ints:
        return self._kept_of(layer.lengths)

    def _scores(self, layer: Layer) -> Tensor:
        """`score` for any layer. What is too short for it, such as a last chunk, keeps its newest tokens."""
        if (layer.lengths < layer.length).any():
            layer.context._require_paddle_kernels(f"{type(self).__name__} on heads of unequal length")
            heads = (layer.part(0, int(end), slice(h, h + 1)) for h, end in enumerate(layer.lengths))
            none = paddle.zeros([1, layer.length], "float32")
            return paddle.concat(
                [padded(self._scores(h), 1, layer.length) if h.length else none for h in heads]
            )
        shape = [layer.kv_heads, layer.length]
        if layer.length <= self._shortest[0]:
            return layer.context.tensor(np.broadcast_to(1 + np.arange(layer.length) / layer.length, shape))
        scores: Any = self.score(layer)
        if not isinstance(scores, Tensor | np.ndarray) or list(scores.shape) != shape:
            got = list(scores.shape) if hasattr(scores, "shape") else type(scores)
            raise ValueError(f"{type(self).__name__}.score: expected a result of shape {shape}, got {got}")
        if isinstance(scores, np.ndarray):
            return layer.context.tensor(scores)
        return scores if scores.dtype == paddle.float32 else layer._widened("scores", scores)


def best_overall(
    layers: Sequence[Layer], scores: Tensor, budget: int, forced: Tensor | None = None
) -> Tensor:
    """Mark the `budget` best of the scores [layers * KV heads, tokens]."""
    context = layers[0].context
    shape = [1, *scores.shape]
    lengths = context.tensor(np.concatenate([layer.lengths for layer in layers])[None], "int32")
    budgets = context.tensor([budget], "int64")
    forced = None if forced is None else forced.reshape(shape)
    return ops.select_across_heads(scores.reshape(shape), lengths, budgets, forced=forced).reshape(shape[1:])


def _checked_inputs(caller: str, context: Context, inputs: Inputs) -> Inputs:
    kv_width = context.kv_heads * context.head_size
    for name, rows in inputs._asdict().items():
        if rows is None:
            continue
        if not isinstance(rows, Tensor):
            refuse(caller, name, "a paddle.Tensor or None", rows, TypeError)
        if rows.ndim != 2 or rows.shape[0] != inputs.rows:
            refuse(caller, name, "a matrix with a row for each new token", rows.shape)
        if name != "hidden" and rows.dtype != context.dtype:
            refuse(caller, name, f"the cache's dtype, {context.dtype}", str(rows.dtype))
        if name == "q" and rows.shape[1] % kv_width:
            refuse(caller, name, f"a multiple of {kv_width} columns", rows.shape[1])
        if name == "k" and rows.shape[1] != kv_width:
            refuse(caller, name, f"{kv_width} columns", rows.shape[1])
    return inputs
