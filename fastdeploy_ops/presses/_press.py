"""What all presses share: the calls that a loop makes, and the hooks that a press implements."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._paddle_kernels import with_paddle_kernels
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._history import Inputs, newest_of
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._snapshots import Snapshottable


class Room(NamedTuple):
    """The most tokens that a press adds to each head: for one layer at a time, and for good."""

    passing: int = 0
    staying: int = 0


class Press(Snapshottable):
    """Decides what a request's cache discards. It keeps no request's state, so one serves many.

    A subclass implements `after_prefill`, `after_step` or `finish`. Its state goes in `context.notes_of`.
    """

    # Whether it reads the query, the exact key or the hidden state of every cached token.
    _reads_every_input: ClassVar[bool] = False
    # Whether its last tokens are a question that steers it, and the token that precedes them in a prompt.
    reads_question: Any = False
    question_delimiter: Any = None

    def compress(
        self,
        context: Context,
        layer: int,
        q: Tensor | None = None,
        k: Tensor | None = None,
        hidden: Tensor | None = None,
        *,
        last_chunk: bool | None = None,
    ) -> None:
        """Act on a layer after its attention.

        Args:
            q: The new tokens' query heads side by side, before RoPE, as `PagedCache.attend` takes them.
            k: Their KV heads.
            hidden: The attention block's input, after its norm.
            last_chunk: False for each chunk of a prefill but the last, and True for that. With None,
                `context.prompt_tokens` decides. Without those, a layer's first call is its whole prefill.
        """
        if ready := self._receive("compress", context, layer, Inputs(q, k, hidden), last_chunk):
            self._act([ready])

    def compress_batch(
        self,
        contexts: Sequence[Context],
        layer: int,
        inputs: Sequence[Inputs] | None = None,
        *,
        last_chunk: bool | None = None,
    ) -> None:
        """`compress` for several slots of one cache. If `compresses_batches`, each kernel runs once."""
        caller = f"{type(self).__name__}.compress_batch"
        if not isinstance(contexts, Sequence) or not all(isinstance(own, Context) for own in contexts):
            refuse(caller, "contexts", "a list of presses.Context", contexts, TypeError)
        if len({own.slot for own in contexts if own.cache is contexts[0].cache}) < len(contexts):
            refuse(caller, "contexts", "different slots of one cache", [own.slot for own in contexts])
        inputs = [Inputs()] * len(contexts) if inputs is None else inputs
        if len(inputs) != len(contexts) or not all(isinstance(own, Inputs) for own in inputs):
            refuse(caller, "inputs", f"a presses.Inputs for each of the {len(contexts)} contexts", inputs)
        requests = zip(contexts, inputs, strict=True)
        received = [self._receive("compress_batch", own, layer, rows, last_chunk) for own, rows in requests]
        self._act([ready for ready in received if ready])

    def finish(self, context: Context) -> None:
        """Call it after the prefill's last layer. Presses with one budget for the whole model evict here."""
        caller = f"{type(self).__name__}.finish"
        if any(history.fed and not history.is_prefilled for history in context._histories):
            raise ValueError(
                f"{caller}: expected a call after the last chunk, got one before last_chunk=True"
            )
        self._finish(context)
        context.cache._settle()
        context._report_unscored(type(self).__name__)

    def after_prefill(self, layer: Layer) -> None:
        """Act on a layer that has its whole prefill."""

    def after_step(self, layer: Layer) -> None:
        """Act on a layer after each later forward pass. `layer.inputs` has that pass's rows."""

    def check_request(self, context: Context, tokens: int) -> None:
        """Raise if the press cannot act on this many tokens, or on this model. It changes nothing."""
        self._check(context, tokens)

    def extra_room(self, tokens: int) -> Room:
        """What the cache must have free beside a context of this length."""
        return Room(
            *np.max([Room(), *(press.extra_room(tokens) for press in self._inner())], axis=0).tolist()
        )

    def newest_inputs(self, context: Context) -> int | None:
        """Of how many of the prefill's last tokens it reads q, k or hidden. None, the default, is all."""
        if not self._is_built_in or self._reads_every_input:
            return None
        counts = [self._own_inputs(context), *(press.newest_inputs(context) for press in self._inner())]
        return None if None in counts else max(count or 0 for count in counts)

    def prefill_limit(self, tokens: int) -> int | None:
        """If it evicts between the chunks of such a prefill: the most tokens that a head should reach."""
        return None

    @property
    def acts_while_decoding(self) -> bool:
        """Whether `compress` must also be called in the steps after the prefill."""
        return type(self).after_step is not Press.after_step

    @property
    def compresses_batches(self) -> bool:
        """Whether `compress_batch` scores, selects and compacts all its requests at once."""
        return False

    def _receive(
        self, method: str, context: Context, index: int, inputs: Inputs, is_last: bool | None
    ) -> Layer | None:
        """Check a call and note its tokens. Returns the layer if it is time to act on it."""
        caller = f"{type(self).__name__}.{method}"
        if not isinstance(context, Context):
            refuse(caller, "context", "a presses.Context", context, TypeError)
        if is_last is not None and not isinstance(is_last, bool | np.bool_):
            refuse(caller, "last_chunk", "True, False or None", is_last, TypeError)
        context.cache._require_no_step(method)
        index = checked_integer(caller, "layer", index, 0, context.layers - 1)
        rows, history = _checked_rows(caller, context, inputs), context._histories[index]
        if history.is_prefilled:
            count = rows or context.cache._steps.latest_counts.item(context.slot)
            if is_last is not None:
                refuse(caller, "last_chunk", f"None, since the prefill of layer {index} has ended", is_last)
            if count > 1 and not history.is_announced and not self._expects_long_steps:
                raise ValueError(
                    f"{caller}: argument 'last_chunk': expected False for each chunk of a prefill but the "
                    f"last, and True for that, got None, and then {count} more tokens for layer {index}, "
                    "which is already compressed"
                )
            history.fed += count
            return Layer(context, index, inputs, is_prefill=False)
        if is_last is None and history.fed and not context.prompt_tokens:
            refuse(caller, "last_chunk", f"True or False, since layer {index} has had a chunk", None)

        layer = Layer(context, index, inputs)
        added, fed = layer.length - history.held, history.fed + layer.length - history.held
        if not fed:
            return None
        if rows > added or (rows < added and self._any("_reads_every_input")):
            refuse(caller, "q", f"a row for each of the {added} tokens in q, k and hidden", rows)
        ends = fed >= (context.prompt_tokens or 0) if is_last is None else bool(is_last)
        if context.prompt_tokens and (fed != context.prompt_tokens if ends else fed >= context.prompt_tokens):
            refuse(
                caller,
                "last_chunk",
                f"True at the prompt's {context.prompt_tokens} tokens, not {fed}",
                is_last,
            )
        if ends:
            self.check_request(context, fed)
        # Rows count back from the newest token, so a gap makes earlier ones useless.
        earlier = history.chunks if rows == added else []
        history.fed = layer.span = layer.next_position = layer._inputs_end = fed
        history.is_prefilled, history.is_announced, history.chunks = (
            ends,
            is_last is not None or bool(context.prompt_tokens),
            [],
        )
        if ends and not earlier:
            return layer
        wanted = self.newest_inputs(context)
        if ends or wanted is not None:
            layer.inputs, earlier = newest_of([*earlier, inputs], wanted), []
        else:
            layer.inputs = newest_of([inputs])
        if ends:
            return layer
        history.chunks = [*earlier, layer.inputs]
        self._after_chunk(layer)
        history.held = layer.length
        return None

    def _act(self, layers: Sequence[Layer]) -> None:
        others = self._cut_together(layers) if len(layers) > 1 else layers
        for layer in others:
            self._apply(layer)
        for layer in layers:
            context = layer.context
            # A GPU is asked once for the prefill, in `finish`, and once a step.
            if context._unscored and (
                not context._is_on_gpu or (not layer.is_prefill and layer.index == context.layers - 1)
            ):
                context._report_unscored(type(self).__name__)

    def _cut_together(self, layers: Sequence[Layer]) -> Sequence[Layer]:
        """Act on the layers that can form a batch. Returns the others."""
        return layers

    def _apply(self, layer: Layer) -> None:
        act = self.after_prefill if layer.is_prefill else self.after_step
        if self._is_built_in:
            return act(layer)
        with with_paddle_kernels(layer.context.place):
            act(layer)

    def _after_chunk(self, layer: Layer) -> None:
        """Act on a layer whose prefill goes on."""

    def _finish(self, context: Context) -> None:
        pass

    def _finish_as_part(self, context: Context) -> None:
        """For a press inside another. A subclass overrides `finish` itself."""
        self._finish(context) if type(self).finish is Press.finish else self.finish(context)

    def _check(self, context: Context, tokens: int) -> None:
        """Refuse a context of this length, or this model."""
        for press in self._inner():
            press._check(context, tokens)

    def _own_inputs(self, context: Context) -> int | None:
        return 0

    @property
    def _expects_long_steps(self) -> bool:
        """Whether several tokens after the prefill are surely a step, such as a question, and not a chunk."""
        return self.acts_while_decoding

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith(__package__)

    def _inner(self) -> Sequence["Press"]:
        return ()

    def _walk(self) -> Iterator["Press"]:
        yield self
        for press in self._inner():
            yield from press._walk()

    def _any(self, trait: str) -> bool:
        return any(getattr(press, trait, False) for press in self._walk())


def _checked_rows(caller: str, context: Context, inputs: Inputs) -> int:
    kv_width, count = context.kv_heads * context.head_size, None
    for name, rows in zip(inputs._fields, inputs, strict=True):
        if rows is None:
            continue
        if not isinstance(rows, Tensor):
            refuse(caller, name, "a paddle.Tensor or None", rows, TypeError)
        shape = rows.shape
        if len(shape) != 2 or count not in (None, shape[0]):
            refuse(caller, name, "a matrix with a row for each new token", shape)
        count, width = shape
        if name != "hidden" and rows.dtype != context.dtype:
            refuse(caller, name, f"the cache's dtype, {context.dtype}", str(rows.dtype))
        if name == "q" and (width % kv_width or not width):
            refuse(caller, name, f"a multiple of {kv_width} columns", width)
        if name == "k" and width != kv_width:
            refuse(caller, name, f"{kv_width} columns", width)
    return count or 0
