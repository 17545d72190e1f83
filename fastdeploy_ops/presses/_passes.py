"""This module follows a request's forward passes, and tells a press when to act on a layer.

Passes before `Press.finish` are the prefill, and passes after it are steps. Within the prefill, a pass is the
last chunk unless `last_chunk` or `Context.prompt_tokens` says that more will follow.
"""

from typing import Any, Protocol

import numpy as np
from paddle import Tensor

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._history import History, Inputs, Phase, newest_of
from fastdeploy_ops.presses._layer import Layer

_HOW_TO_CHUNK = "Chunks need last_chunk=False with each but the last, or Context(prompt_tokens=...)"


class Receiver(Protocol):
    """A prefill needs this much of its press."""

    def check_request(self, context: Context, tokens: int) -> None: ...

    def newest_inputs(self, context: Context) -> int | None: ...

    def _after_chunk(self, layer: Layer) -> None: ...

    def _any(self, trait: str) -> bool: ...


def receive(
    press: Receiver, method: str, context: Context, index: int, inputs: Inputs, last_chunk: Any
) -> Layer | None:
    """Check a pass and note its tokens. Return the layer if the press should act on it now."""
    caller = f"{type(press).__name__}.{method}"
    _check_context(caller, context)
    if last_chunk is not None and not isinstance(last_chunk, bool | np.bool_):
        refuse(caller, "last_chunk", "True, False or None", last_chunk, TypeError)
    context.cache._require_no_step(method)
    index = checked_integer(caller, "layer", index, 0, context.layers - 1)
    _check_inputs(caller, context, inputs)
    history = context._histories[index]
    if history.phase is Phase.PREFILLING:
        return _receive_chunk(press, caller, Layer(context, index, inputs), last_chunk)
    if last_chunk is not None:
        refuse(caller, "last_chunk", f"None, since the prefill of layer {index} has ended", last_chunk)
    if history.phase is Phase.PREFILLED:
        raise ValueError(
            f"{caller}: expected a call of finish, since layer {index} has had its whole prefill, got "
            f"another pass. {_HOW_TO_CHUNK}"
        )
    history.step_tokens = inputs.rows or context.cache._steps.latest_counts.item(context.slot)
    history.fed += history.step_tokens
    return Layer(context, index, inputs, is_prefill=False)


def end_prefill(caller: str, context: Context) -> None:
    """Make all later passes steps."""
    _check_context(caller, context)
    for history in context._histories:
        if history.phase is Phase.PREFILLING and history.fed:
            raise ValueError(
                f"{caller}: expected a call after the last chunk, got one before last_chunk=True"
            )
        if history.step_tokens:
            raise ValueError(
                f"{caller}: expected one call, after the prefill, got another after a later pass. "
                f"{_HOW_TO_CHUNK}"
            )
    for history in context._histories:
        if history.phase is Phase.PREFILLED:
            history.phase = Phase.DECODING


def _receive_chunk(press: Receiver, caller: str, layer: Layer, last_chunk: Any) -> Layer | None:
    context, history, rows = layer.context, layer._history, layer.inputs.rows
    if last_chunk is None and history.fed and not context.prompt_tokens:
        refuse(caller, "last_chunk", f"True or False, since layer {layer.index} has had a chunk", None)
    added = layer.length - history.held
    fed = history.fed + added
    if not fed:
        return None
    if rows > added or (rows < added and press._any("_reads_every_input")):
        refuse(caller, "q", f"a row for each of the {added} tokens in q, k and hidden", rows)
    is_last = _is_last_chunk(caller, context.prompt_tokens, fed, last_chunk)
    if is_last:
        press.check_request(context, fed)
    history.fed = layer.span = layer.next_position = layer._inputs_end = fed
    if rows < added:
        # Rows count back from the newest token, so a gap makes the earlier ones useless.
        history.chunks = []
    if is_last:
        if history.chunks:
            layer.inputs = newest_of([*history.chunks, layer.inputs], press.newest_inputs(context))
        history.phase, history.chunks = Phase.PREFILLED, []
        return layer
    layer.inputs = _keep_inputs(history, layer.inputs, press.newest_inputs(context))
    press._after_chunk(layer)
    history.held = layer.length
    return None


def _is_last_chunk(caller: str, prompt_tokens: int | None, fed: int, last_chunk: bool | None) -> bool:
    if prompt_tokens is None:
        return last_chunk is None or bool(last_chunk)
    is_last = fed == prompt_tokens
    if fed > prompt_tokens or last_chunk not in (None, is_last):
        refuse(caller, "last_chunk", f"True at the prompt's {prompt_tokens} tokens, not {fed}", last_chunk)
    return is_last


def _keep_inputs(history: History, inputs: Inputs, wanted: int | None) -> Inputs:
    """Copy the rows that the press will read, since the loop may overwrite its tensors, and return them."""
    if wanted is None:
        # Joining all rows after each chunk would take quadratic time.
        history.chunks.append(newest_of([inputs]))
    else:
        history.chunks = [newest_of([*history.chunks, inputs], wanted)]
    return history.chunks[-1]


def _check_context(caller: str, context: Any) -> None:
    if not isinstance(context, Context):
        refuse(caller, "context", "a presses.Context", context, TypeError)


def _check_inputs(caller: str, context: Context, inputs: Inputs) -> None:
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
