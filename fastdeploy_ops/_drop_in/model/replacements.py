"""These replacements decide, call by call, whether our product or layer serves in FastDeploy's place."""

import abc
import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from paddle import Tensor

from fastdeploy_ops._drop_in.meaning import is_in_graph
from fastdeploy_ops._drop_in.model.attention import LayerQkv
from fastdeploy_ops._drop_in.model.layers import FusedLayer
from fastdeploy_ops._drop_in.model.trials import numbers_of, random_rows, rows_differ
from fastdeploy_ops._drop_in.model.weights import Experts, Product
from fastdeploy_ops._drop_in.report import Mismatch, Tally, log
from fastdeploy_ops._drop_in.wrapper import Arguments, DelegatedError, Keywords
from fastdeploy_ops._upstream.form import Function

# For each configuration: whether ours agreed in its trial.
Verdicts = dict[Hashable, bool]
# With more rows on a GPU, cuBLAS and DeepGEMM are faster. A fused layer saves launches, and so takes more.
MOST_ROWS, _MOST_FUSED_ROWS = 32, 64
_ANY_ROWS = 2**63
# A large residual would hide what a layer adds to it.
_TRIAL_RESIDUAL = 2**-6


class Replacement(abc.ABC):
    """Without `theirs` there is no trial, and ours serves every call."""

    refusals: tuple[type[Exception], ...] = ()

    def __init__(self, theirs: Function | None, tally: Tally, verdicts: Verdicts) -> None:
        self.theirs, self.tally, self._verdicts = theirs, tally, verdicts
        self._has_passed = theirs is None

    @abc.abstractmethod
    def _configuration(self) -> Hashable: ...

    @abc.abstractmethod
    def _difference(self, x: Tensor, *context: Any) -> str:
        """Run both on random rows like `x`, and say how the results differ."""

    @abc.abstractmethod
    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        """It has the parameters of FastDeploy's function."""

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any:
        return self._run(*arguments, **keywords)

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        raise DelegatedError("not compared")

    def _require_trial(self, x: Tensor, *context: Any) -> None:
        configuration = self.tally.name, x.dtype, self._configuration()
        if configuration not in self._verdicts:
            if is_in_graph([x]):
                raise DelegatedError("not compared yet")
            try:
                why = self._difference(x, *context)
            except Exception as error:
                why = f"raised {error!r}"
            if why:
                message = "fastdeploy-ops: FastDeploy's %s keeps the configuration %s: its trial %s."
                log.warning(message, self.tally.name, configuration[1:], why)
            self._verdicts[configuration] = not why
        if not self._verdicts[configuration]:
            raise DelegatedError("failed its trial")
        self._has_passed = True


def differs(why: str, what: str = "result") -> str:
    return f"gave a {what} that differs {why}" if why else ""


def _judge(ours: Tensor, has_fp8: bool) -> Callable[[Any], Mismatch | None]:
    def judge(theirs: Tensor) -> Mismatch | None:
        why = rows_differ(theirs, ours, has_fp8)
        return Mismatch("out", f"'out' differs {why}") if why else None

    return judge


class ProductReplacement(Replacement):
    """This stands for `apply` of a linear layer's method."""

    refusals = TypeError, ValueError

    def __init__(self, layer: Any, product: Product, theirs: Function | None, *rest: Any) -> None:
        super().__init__(theirs, *rest)
        self._layer, self._product = layer, product
        self._most_rows = _ANY_ROWS
        has_faster_rival = theirs and (product.has_blocks or product.format == "columns")
        if has_faster_rival and layer.weight.place.is_gpu_place():
            self._most_rows = MOST_ROWS

    def _configuration(self) -> Hashable:
        return self._product.configuration()

    def _difference(self, x: Tensor, *context: Any) -> str:
        assert self.theirs
        rows = random_rows(np.random.default_rng(0), x.shape[1], x)
        theirs, ours = self.theirs(self._layer, rows), self._product(rows)
        return differs(rows_differ(theirs, ours, self._product.format == "fp8"))

    def _rows(self, layer: Any, x: Tensor) -> Tensor:
        if layer is not self._layer:
            raise DelegatedError("layers share the method")
        return x

    def _run(self, layer: Any, x: Tensor) -> Tensor:
        x = self._rows(layer, x)
        if self.theirs and x.ndim != 2:
            raise DelegatedError("not a matrix")
        # The trial comes first, since the calls with few rows may all be in graphs.
        if not self._has_passed:
            self._require_trial(x)
        if x.shape[0] > self._most_rows:
            raise DelegatedError("many rows")
        return self._product(x)

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        x = self._rows(*arguments, **keywords)
        if x.ndim != 2:
            raise DelegatedError("not a matrix")
        return _judge(self._product(x), self._product.format == "fp8")


class ExpertsReplacement(Replacement):
    """This stands for `apply` of a `FusedMoE`'s fp8 method, which would run Triton kernels."""

    refusals = TypeError, ValueError

    def __init__(self, layer: Any, experts: Experts, *rest: Any) -> None:
        super().__init__(*rest)
        self._layer, self._experts = layer, experts

    def _configuration(self) -> Hashable:
        return self._experts.configuration()

    def _difference(self, x: Tensor, *context: Any) -> str:
        assert self.theirs
        rows, (gate,) = random_rows(np.random.default_rng(0), x.shape[1], x), context
        theirs, ours = self.theirs(self._layer, rows, gate), self._experts(rows, gate)
        return differs(rows_differ(theirs, ours, has_fp8=True))

    def _rows_and_gate(self, layer: Any, x: Tensor, gate: Any, **extras: Any) -> tuple[Tensor, Any]:
        for name, extra in extras.items():
            if extra is None:
                continue
            if self.theirs:
                raise DelegatedError(f"has {name}")
            raise NotImplementedError(f"FusedMoE: standalone, fp8 experts take no {name}")
        return x, gate

    def _run(self, *arguments: Any, **keywords: Any) -> Tensor:
        x, gate = self._rows_and_gate(*arguments, **keywords)
        if not self._has_passed:
            self._require_trial(x, gate)
        return self._experts(x, gate)

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        return _judge(self._experts(*self._rows_and_gate(*arguments, **keywords)), has_fp8=True)


@contextlib.contextmanager
def with_attributes(layers: list[Any], **values: Any) -> Iterator[None]:
    saved = [(vars(layer), name, vars(layer).get(name)) for layer in layers for name in values]
    for layer in layers:
        vars(layer).update(values)
    try:
        yield
    finally:
        for attributes, name, value in saved:
            if value is None:
                del attributes[name]
            else:
                attributes[name] = value


class LayerReplacement(Replacement):
    """This stands for a decoder layer's `forward`, whose unfused steps are the test of ours."""

    def __init__(self, fused: FusedLayer, has_deepgemm: bool, *rest: Any) -> None:
        super().__init__(*rest)
        self._fused, self._most_rows = fused, _ANY_ROWS
        has_faster_rival = any(
            product.format == "columns" or (product.has_blocks and has_deepgemm) for product in fused.products
        )
        if has_faster_rival and fused.layer.input_layernorm.weight.place.is_gpu_place():
            self._most_rows = _MOST_FUSED_ROWS

    def _configuration(self) -> Hashable:
        return self._fused.configuration()

    def _difference(self, x: Tensor, *context: Any) -> str:
        """Attention would write to the cache, so a stand-in takes its place. No rank waits for another."""
        assert self.theirs
        fused, rng, (forward_meta,) = self._fused, np.random.default_rng(0), context
        attended = random_rows(rng, fused.attended_width, x)
        hidden, residual = (random_rows(rng, x.shape[1], x, scale=_TRIAL_RESIDUAL) for _ in range(2))
        formats = [part.format for part in (*fused.products, fused.experts) if part]
        summing = [part for part in fused.layer.sublayers() if hasattr(part, "reduce_results")]
        seen = []

        def attend(qkv: Tensor | LayerQkv, forward_meta: Any) -> Tensor:
            seen.append(qkv.numbers() if isinstance(qkv, LayerQkv) else numbers_of(qkv))
            return attended

        with (
            with_attributes([fused.layer.self_attn.attn], forward=attend),
            with_attributes(summing, reduce_results=False),
        ):
            for given in (None, residual):
                results = [forward(forward_meta, hidden, given) for forward in (self.theirs, fused)]
                theirs, ours = (
                    np.sum([numbers_of(part) for part in parts if part is not None], 0) for parts in results
                )
                if why := rows_differ(seen[-2], seen[-1], "fp8" in formats):
                    return differs(why, "QKV")
                if why := rows_differ(theirs, ours, "fp8" in formats, fused.experts is not None):
                    return differs(why)
        return ""

    def _run(self, forward_meta: Any, hidden_states: Tensor, residual: Tensor | None = None) -> Any:
        if self._fused.has_hooks():
            raise DelegatedError("has a hook")
        if not self._has_passed:
            self._require_trial(hidden_states, forward_meta)
        if hidden_states.shape[0] > self._most_rows:
            raise DelegatedError("many rows")
        return self._fused(forward_meta, hidden_states, residual)
