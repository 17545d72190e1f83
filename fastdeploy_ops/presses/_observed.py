"""These presses score by the prefill's attention weights."""

import copy
from dataclasses import dataclass

import numpy as np
import paddle

from fastdeploy_ops._arrays import Array
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._ends import ends_first
from fastdeploy_ops.presses._heads import Marks
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import received_attention, with_ends
from fastdeploy_ops.presses._scorer import RatioPress, ScorerPress
from fastdeploy_ops.presses._wrappers import even_parts, rerotate


@dataclass
class ObservedAttentionPress(ScorerPress):
    """This press keeps the tokens that get most attention, on average over the queries that see them."""

    _reads_every_input = True

    def _score(self, layer: Layer) -> Array:
        queries = layer._queries()
        if layer._has_gaps:
            queries = layer._of_cached(queries.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
        received = received_attention(queries, layer._keys, layer._head_lengths)
        return received.mean(1) / (layer.length - layer.context._places(layer.length))


@dataclass
class FinchPress(RatioPress):
    """Finch keeps what the question attends to. The question is prefilled with the context, and stays.

    In a prompt, `delimiter_token_id` stands between the two, and never reaches the model. `LLM.answer`
    needs none, and another loop sets `Context.question_tokens`. With `chunk_length`, each run of so many
    tokens keeps its share.
    """

    chunk_length: int | None = settings.integer(None, 1)
    normalize_scores: bool = settings.flag(True)
    rerotate_keys: bool = settings.flag(True)
    delimiter_token_id: int | None = settings.integer(None, 0, 2**62)
    reads_question = True

    @property
    def question_delimiter(self) -> int | None:
        return self.delimiter_token_id

    def after_prefill(self, layer: Layer) -> None:
        if not self._ratio_of(layer.length) or layer.length <= layer.context.question_tokens:
            return
        keep = Array.full((layer.kv_heads, layer.length), False, layer.context.place, paddle.bool)
        counts = np.zeros_like(layer.lengths)
        for heads, part in even_parts(layer):
            counts[heads] = self._mark(part, keep[heads])
        layer.evict(Marks(keep, counts))
        if self.rerotate_keys:
            rerotate(self, layer)

    def _finish(self, context: Context) -> None:
        # kvpress counts the delimiter's position.
        context.position_shift += not self.rerotate_keys and self.delimiter_token_id is not None

    def _inputs_read(self, context: Context) -> int:
        return context.question_tokens

    def _check(self, context: Context, tokens: int) -> None:
        caller, question = type(self).__name__, context.question_tokens
        if not 0 < question <= tokens:
            refuse(
                "Context", "question_tokens", f"1 to {tokens}, since {caller} reads the question", question
            )
        ratio = self._ratio_of(tokens)
        if ratio and self.chunk_length and self.chunk_length <= question / (1 - ratio):
            expected = f"more than {question / (1 - ratio):g}, so that a chunk keeps {question} tokens"
            refuse(caller, "chunk_length", expected, self.chunk_length)

    def _mark(self, layer: Layer, keep: Array) -> int:
        scores, size = self._scores(layer), self.chunk_length or layer.length
        bounds = np.array([*range(0, layer.length, size), layer.length])
        by_ratio = copy.copy(self)
        if self.chunk_length:
            by_ratio.compression_ratio = self._ratio_of(layer.length)
        counts = by_ratio._kept_of(np.diff(bounds))
        if counts.min() < (question := layer.context.question_tokens):
            scores = ends_first(layer.context, scores, 0, question, layer.lengths)
        for start, end, count in zip(bounds.tolist(), bounds[1:].tolist(), counts.tolist(), strict=False):
            keep[:, start:end] = layer.part(start, end).best(scores[:, start:end], count)
        return int(counts.sum())

    def _scores(self, layer: Layer) -> Array:
        question = layer.context.question_tokens
        queries = layer._queries(question)
        if queries.shape[2] < question:
            refuse(
                "Press.compress", "q", f"a row for each of the question's {question} tokens", queries.shape[2]
            )
        positions = layer.context._places(layer.span)[-question:]
        weights = positions.copy() if self.normalize_scores else None
        received = received_attention(queries, layer._keys, layer._head_lengths, row_weights=weights)
        scores = received.mean(1) / question
        return with_ends(
            scores, 0, question, scores[:, :-question].max() + 1 if layer.length > question else 1
        )
