"""This module reads the press, and gives each of a server's processes its part of the work."""

import functools
import os
import sys
from types import ModuleType
from typing import Any

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.hooks import after_method
from fastdeploy_ops._drop_in.model import attention
from fastdeploy_ops._drop_in.op_replacement import OpReplacement
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.pressing import openings, refusals
from fastdeploy_ops._drop_in.pressing.scheduler import Scheduler
from fastdeploy_ops._drop_in.pressing.worker import Worker
from fastdeploy_ops._drop_in.report import log, report
from fastdeploy_ops._drop_in.settings import PRESS
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords, Replacement
from fastdeploy_ops._library import load_parts
from fastdeploy_ops._upstream.modules import RUNNER_MODULE, SCHEDULER_MODULE
from fastdeploy_ops.presses import ScorerPress
from fastdeploy_ops.presses._naming import parse_press


def read_press(text: str) -> ScorerPress:
    # A worker starts as a script, so it would not look there for a user's class.
    sys.path.append(os.getcwd())
    _, press = parse_press(PRESS, text)
    if not isinstance(press, ScorerPress) or not press._has_even_budget:
        raise ValueError(
            f"{PRESS}: expected a scorer that keeps the same number of tokens in every head and layer, and "
            f"only scores, got {type(press).__name__}"
        )
    return press


class Pressing:
    def __init__(self, plan: Plan) -> None:
        self._press, self._min_tokens = read_press(plan.settings.press), plan.settings.press_min_tokens
        refusals.check_plan(plan)
        load_parts("arrays", "compression")
        self._tally = report.add("press")
        self._tally.form = plan.settings.press
        self._tally.counts = dict.fromkeys(
            ("prompts", "tokens_evicted", "blocks_returned", "scorer_failures"), 0
        )
        self.worker: Worker | None = None

    def adapted(self, replacement: OpReplacement) -> Replacement:
        if replacement.tally.name in refusals.COUNTING_OPS:
            return _CountingOp(replacement, self)
        return replacement

    def take_over(self) -> None:
        after_import("fastdeploy.config", self._adapt_config)
        after_import("fastdeploy.engine.request", openings.carry_openings)
        measure = functools.partial(openings.measure_openings, min_tokens=self._min_tokens)
        after_import("fastdeploy.input.preprocess", measure)
        after_import(SCHEDULER_MODULE, self._adapt_scheduler)
        after_import(RUNNER_MODULE, self._adapt_runner)

    def _adapt_config(self, module: ModuleType) -> None:
        after_method(module.FDConfig, "postprocess", refusals.check_configuration)

    def _adapt_scheduler(self, module: ModuleType) -> None:
        def adapt(manager: Any, *arguments: Any, **keywords: Any) -> None:
            Scheduler(manager, self._press, self._min_tokens, self._tally)
            message = "fastdeploy-ops: %s compresses the cache of each prompt of %d tokens or more."
            log.warning(message, self._tally.form, self._min_tokens)

        after_method(module.ResourceManagerV1, "__init__", adapt)

    def _adapt_runner(self, module: ModuleType) -> None:
        def adapt(runner: Any) -> None:
            parallel = runner.parallel_config
            for part in self._press._walk():
                part._keep_heads_of(parallel.tensor_parallel_rank, parallel.tensor_parallel_size)
            self.worker = Worker(runner, self._press, self._tally)

        after_method(module.GPUModelRunner, "load_model", adapt)


class _CountingOp:
    """FastDeploy's op would misread a pressed slot, so no call goes back to it."""

    refusals: tuple[type[Exception], ...] = ()

    def __init__(self, inner: OpReplacement, pressing: Pressing) -> None:
        self._inner, self._pressing = inner, pressing
        self.theirs, self.tally, self.shadow = inner.theirs, inner.tally, inner.shadow
        self._is_attention = inner.tally.name == attention.OP

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        try:
            result = self._inner.serve(arguments, keywords)
        except DelegatedError as reason:
            raise RuntimeError(
                f"{PRESS}: a press needs our {self.tally.name}, which cannot serve this call: {reason}"
            ) from None
        worker = self._pressing.worker
        if self._is_attention and worker and worker.chunks:
            worker.after_attention(self._inner.by_name(arguments, keywords))
        return result
