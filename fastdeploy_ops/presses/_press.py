"""All presses share the calls that a loop makes, and the hooks that a press implements."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from paddle import Tensor

from fastdeploy_ops._checks import refuse
from fastdeploy_ops._paddle_kernels import with_paddle_kernels
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._history import Inputs
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._passes import end_prefill, receive
from fastdeploy_ops.presses._snapshots import Snapshottable


class Room(NamedTuple):
    """A press adds at most `passing` tokens to each head of one layer at a time, and `staying` for good."""

    passing: int = 0
    staying: int = 0


class Press(Snapshottable):
    """A press decides what a request's cache discards. It keeps no request's state, so one serves many.

    A subclass implements `after_prefill`, `after_step` or `finish`. Its state goes in `context.notes_of`.
    """

    # Some presses read the query, the exact key or the hidden state of every cached token.
    _reads_every_input: ClassVar[bool] = False
    # The arrays of a scorer's `data` that have a part for each head, and the axis of those parts.
    _head_axes: ClassVar[Mapping[str, int]] = {}
    # A question at the prefill's end can steer a press. In a prompt, the delimiter precedes it.
    reads_question: Any = False
    question_delimiter: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        definer = next(base for base in cls.__mro__ if "finish" in vars(base))
        if definer is cls or not issubclass(definer, Press):
            cls.finish = _ending_prefill(cls.finish)  # type: ignore[method-assign]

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
        """Act on a layer after its attention. Calls before `finish` are the prefill, and later ones steps.

        Args:
            q: The new tokens' query heads side by side, before RoPE, as `PagedCache.attend` takes them.
            k: Their KV heads.
            hidden: The attention block's input, after its norm.
            last_chunk: Pass False with each chunk of a prefill but the last, and True with that. It is not
                needed for a whole prefill, or if the context has `prompt_tokens`.
        """
        if ready := receive(self, "compress", context, layer, Inputs(q, k, hidden), last_chunk):
            self._act([ready])

    def compress_batch(
        self,
        contexts: Sequence[Context],
        layer: int,
        inputs: Sequence[Inputs] | None = None,
        *,
        last_chunk: bool | None = None,
    ) -> None:
        """Do `compress` for several slots of one cache. If `compresses_batches`, each kernel runs once."""
        caller = f"{type(self).__name__}.compress_batch"
        if not isinstance(contexts, Sequence) or not all(isinstance(item, Context) for item in contexts):
            refuse(caller, "contexts", "a list of presses.Context", contexts, TypeError)
        slots = [context.slot for context in contexts]
        if len(set(slots)) < len(slots) or any(other.cache is not contexts[0].cache for other in contexts):
            refuse(caller, "contexts", "different slots of one cache", slots)
        inputs = [Inputs()] * len(contexts) if inputs is None else inputs
        if len(inputs) != len(contexts) or not all(isinstance(rows, Inputs) for rows in inputs):
            refuse(caller, "inputs", f"a presses.Inputs for each of the {len(contexts)} contexts", inputs)
        received = [
            receive(self, "compress_batch", context, layer, rows, last_chunk)
            for context, rows in zip(contexts, inputs, strict=True)
        ]
        self._act([ready for ready in received if ready])

    def finish(self, context: Context) -> None:
        """End the prefill, after its last layer. Presses with one budget for the whole model evict here."""
        end_prefill(f"{type(self).__name__}.finish", context)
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
        """Return an upper bound on the tokens that the press adds to a context of this length."""
        rooms = [press.extra_room(tokens) for press in self._inner()]
        return Room(max((passing for passing, _ in rooms), default=0), sum(staying for _, staying in rooms))

    def newest_inputs(self, context: Context) -> int | None:
        """Return how many of the prefill's last rows of q, k or hidden the press reads, or None for all."""
        if not self._is_built_in or self._reads_every_input:
            return None
        counts = [self._inputs_read(context), *(press.newest_inputs(context) for press in self._inner())]
        return None if None in counts else max(count or 0 for count in counts)

    def prefill_limit(self, tokens: int) -> int | None:
        """Return the most tokens that a head should reach, if the press evicts between a prefill's chunks."""
        return None

    @property
    def acts_while_decoding(self) -> bool:
        """If this is True, `compress` must also be called in the steps after the prefill."""
        return type(self).after_step is not Press.after_step

    @property
    def compresses_batches(self) -> bool:
        """If this is True, `compress_batch` scores, selects and compacts all its requests at once."""
        return False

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
        """Act on the layers that can form a batch, and return the others."""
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
        """Finish a press that is inside another. A user's subclass overrides `finish` itself."""
        if type(self).finish is Press.finish:
            self._finish(context)
        else:
            self.finish(context)

    def _check(self, context: Context, tokens: int) -> None:
        """Refuse a context of this length, or this model."""
        for press in self._inner():
            press._check(context, tokens)

    def _inputs_read(self, context: Context) -> int | None:
        """Return `newest_inputs` for this press alone, without its inner presses."""
        return 0

    def _keep_heads_of(self, rank: int, ranks: int) -> None:
        """Under tensor parallelism, a rank's cache has only some of the model's heads."""
        if self._head_axes and (data := vars(self).get("data")):
            vars(self)["data"] = data.share_of(rank, ranks, self._head_axes)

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


def _ending_prefill(hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap a subclass's `finish`, which need not call that of its base."""

    @functools.wraps(hook)
    def finish(press: Press, context: Context, *arguments: Any, **options: Any) -> None:
        end_prefill(f"{type(press).__name__}.finish", context)
        hook(press, context, *arguments, **options)

    return finish
