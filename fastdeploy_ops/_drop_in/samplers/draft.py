"""This class serves the sampler of FastDeploy's draft model. Its guess is the likeliest token."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in.report import Mismatch
from fastdeploy_ops._drop_in.samplers import logprobs
from fastdeploy_ops._drop_in.samplers.penalties import SPECULATIVE_PENALTY
from fastdeploy_ops._drop_in.samplers.replacements import SamplerReplacement
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords
from fastdeploy_ops._transfers import empty, uploaded

_STATE_OF_FIRST_TOKENS = (
    "cu_next_token_offset",
    "cu_batch_token_offset",
    "seq_lens_this_time",
    "seq_lens_encoder",
)


class DraftReplacement(SamplerReplacement):
    name, entry = "MTPSampler", "sample_tokens"
    signatures = dict.fromkeys(
        ["self logits sampling_metadata max_model_len share_inputs"], (SPECULATIVE_PENALTY,)
    )

    def _prepare(self, release: str) -> None:
        self._zeros: Tensor | None = None

    def _likeliest(self, logits: Tensor, **keywords: Any) -> Any:
        if self._zeros is None or self._zeros.shape[0] < logits.shape[0]:
            self._zeros = uploaded(np.zeros(2 * logits.shape[0] + 1, np.int64), logits.place)
        return _ops.sample_tokens(logits, self._zeros, self._zeros, top_k=1, **keywords)

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        given = self._named(arguments, keywords)
        sampler, logits, metadata, length, state = (given[name] for name in self.names)
        if self.release != "2.6":
            logits = self._penalized(self._penalty.run, logits, metadata, state, length)
        tokens = self._likeliest(logits).tokens
        counts = state["batch_token_num"][: state["seq_lens_this_time"].shape[0]]
        output = self._output(None, None, counts, state["cu_batch_token_offset"])
        # 2.3 has no such option.
        is_on = getattr(sampler, "enable_draft_logprob", True)
        if is_on and metadata.max_num_logprobs is not None and state["substep"] == 0:
            self._add_logprobs(output, sampler, metadata, state, tokens)
        return tokens, output

    def _add_logprobs(self, output: Any, sampler: Any, metadata: Any, state: Any, guesses: Tensor) -> None:
        counts = output.token_num_per_batch.numpy().ravel()
        rows, place = int(counts.sum()), guesses.place
        tokens, logits = empty([rows], paddle.int64, place), state["draft_logits"][:rows]
        layout = (state[name] for name in _STATE_OF_FIRST_TOKENS)
        self.module.speculate_insert_first_token(tokens, state["accept_tokens"], guesses, *layout)
        output.sampled_token_ids = tokens
        if not logprobs.are_ours(sampler, metadata):
            is_logits = sampler.logprobs_mode.endswith("logits")
            scores = logits.clone() if is_logits else sampler.compute_logprobs(logits, metadata)
            output.logprobs_tensors = sampler.gather_logprobs(
                scores, metadata.max_num_logprobs, token_ids=tokens
            )
            return

        def of_rows(setting: Any) -> Any:
            if not isinstance(setting, Tensor):
                return setting
            return uploaded(setting.numpy().ravel()[: len(counts)].repeat(counts), place)

        settings = dict(zip(logprobs.OPTIONS, logprobs.options(metadata, False), strict=True))
        settings |= {"temperature": metadata.temperature, "top_p": metadata.top_p}
        # The bias makes each row draw its given token, and the logprobs do not see it.
        bias = uploaded(np.full((rows, 1), 1e30, np.float32), place)
        drawn = self._likeliest(
            logits,
            bias_ids=tokens.reshape([rows, 1]),
            bias_values=bias,
            **{name: of_rows(setting) for name, setting in settings.items()},
        )
        results = tokens, drawn.logprob, drawn.top_ids, drawn.top_logprobs, drawn.rank
        output.logprobs_tensors = logprobs.as_theirs(logprobs.packed(results, rows), self.release == "2.6")

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        raise DelegatedError("a guess cannot be wrong")
