"""This module puts our products and layers into each model that FastDeploy loads.

Only methods of the model's own objects are replaced, so FastDeploy's classes and stored bytes stay.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import paddle

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._drop_in.model import attention, machete
from fastdeploy_ops._drop_in.model.after_pass import (
    HeadReplacement,
    LogitsReplacement,
    PostProcessReplacement,
)
from fastdeploy_ops._drop_in.model.layers import FusedLayer
from fastdeploy_ops._drop_in.model.replacements import (
    ExpertsReplacement,
    LayerReplacement,
    ProductReplacement,
    Verdicts,
)
from fastdeploy_ops._drop_in.model.weights import Experts, Product
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.report import report
from fastdeploy_ops._drop_in.settings import Mode
from fastdeploy_ops._drop_in.wrapper import wrap
from fastdeploy_ops._upstream.methods import UnknownError, known
from fastdeploy_ops._upstream.modules import (
    EXPERTS,
    LAYERS,
    LOGITS,
    MACHETE,
    POST_PROCESS,
    POST_PROCESS_MODULE,
    PRODUCTS,
)

_LOADERS = {
    "default_loader": "DefaultModelLoader",
    "default_loader_v1": "DefaultModelLoaderV1",
    "dummy_loader": "DummyModelLoader",
}
# These hand a layer's results on to the next norm, and use them for nothing else.
_MODELS = "Qwen2Model", "Qwen3Model", "Qwen3MoeModel", "Ernie4_5_Model", "Ernie4_5_MTPModel"
# A fused layer does the work of these, so it would undo their exclusion.
_WITHIN_LAYERS = PRODUCTS, "fused_rms_norm", "cutlass_scaled_mm", "dynamic_per_token_scaled_fp8_quant"
_WITHIN_MIXTURES = EXPERTS, "moe_topk_select", "moe_expert_dispatch", "moe_expert_ffn", "moe_expert_reduce"


def _has_base(layer: Any, name: str) -> bool:
    return any(base.__name__ == name for base in type(layer).__mro__)


@contextlib.contextmanager
def _or_left_alone(name: str) -> Iterator[None]:
    """The report lists each reason once, however many layers have it."""
    try:
        yield
    # A release that we do not know can lack any attribute.
    except (UnknownError, AttributeError) as reason:
        tally = report.tally_of(name)
        form, reasons = tally.form, list(filter(None, tally.left_alone.split("; ")))
        if str(reason) not in reasons:
            tally.leave_alone("; ".join([*reasons, str(reason)]))
            tally.form = form


class Takeover:
    def __init__(self, plan: Plan, config: Any, verdicts: Verdicts) -> None:
        self._plan, self._config, self._verdicts = plan, config, verdicts
        self._envs = importlib.import_module("fastdeploy.envs")
        self._on_gpu = paddle.get_device().startswith("gpu")
        self._is_standalone = plan.mode is Mode.STANDALONE

    def _check_excluded(self, *names: str) -> None:
        for name in names:
            if self._plan.settings.excludes(name):
                raise UnknownError("excluded" if name == names[0] else f"{name} is excluded")

    def _check_allowed(self, *names: str) -> None:
        """This is for the products that FastDeploy can do without us."""
        self._check_excluded(*names)
        if self._config.graph_opt_config and self._config.graph_opt_config.graph_opt_level > 0:
            raise UnknownError("the model runs as a static graph")
        if self._on_gpu and getattr(self._envs, "FD_DETERMINISTIC_MODE", False):
            raise UnknownError("in deterministic mode a row's bits must not depend on the batch")

    def _put(self, owner: Any, method: str, replacement: Any, form: str) -> None:
        replacement.tally.form = form
        vars(owner)[method] = wrap(replacement, method, self._plan.mode, self._plan.settings)

    def before_loading(self) -> None:
        # The first model decides, since its packed weights need the same pair from then on.
        if MACHETE in report.tallies or not self._config.quant_config or not machete.is_used(self._envs):
            return
        with _or_left_alone(MACHETE):
            if self._plan.mode is Mode.SHADOW:
                raise UnknownError("ours stores another layout")
            if not self._is_standalone:
                self._check_allowed(MACHETE, PRODUCTS)
                try:
                    machete.hold_trial(self._config.model_config.dtype)
                except (RuntimeError, TypeError, ValueError, OSError) as error:
                    raise UnknownError(f"its trial raised {error!r}") from None
            machete.replace()
            report.tally_of(MACHETE).form = "fused_linear"

    def after_loading(self, model: Any) -> None:
        parts = model.sublayers(include_self=True)
        for part in parts:
            if _has_base(part, "LinearBase"):
                with _or_left_alone(PRODUCTS):
                    self._take_product(part)
            elif _has_base(part, "FusedMoE"):
                with _or_left_alone(EXPERTS):
                    self._take_experts(part)
        for parent in parts:
            for layer in (layer for child in parent.children() for layer in child.children()):
                if hasattr(layer, "self_attn") and hasattr(layer, "mlp"):
                    with _or_left_alone(LAYERS):
                        self._take_layer(parent, layer)
        if self._plan.mode is Mode.SHADOW:
            return
        if hasattr(model, "lm_head"):
            with _or_left_alone(PRODUCTS):
                self._take_head(model.lm_head.linear)
            with _or_left_alone(LOGITS):
                self._take_logits(model)
        if module := sys.modules.get(POST_PROCESS_MODULE):
            with _or_left_alone(POST_PROCESS):
                self._take_post_process(module)

    def _take_product(self, layer: Any) -> None:
        # A router's rounding decides its choice, and tensor cores take no float32.
        if layer.skip_quant or layer.weight.dtype == paddle.float32:
            return
        product, method = Product(layer), layer.quant_method
        # Unquantised on the CPU, and fp8 without blocks, it runs on our ops already.
        if not product.method or (product.format == "fp8" and not product.has_blocks):
            return
        known(method.apply)
        # Paddle multiplies by packed weights only on a GPU, and DeepGEMM is a part of the extension.
        can_fall_back = not self._is_standalone if product.has_blocks else self._on_gpu or product.is_machete
        if can_fall_back:
            self._check_allowed(PRODUCTS)
        theirs = method.apply if can_fall_back else None
        replacement = ProductReplacement(layer, product, theirs, report.tally_of(PRODUCTS), self._verdicts)
        self._put(method, "apply", replacement, "fused_linear")

    def _take_experts(self, layer: Any) -> None:
        method = layer.quant_method
        # The others call ops that we replace one by one.
        if type(method).__name__ not in ("BlockWiseFP8MoEMethod", "Wfp8Afp8MoEMethod"):
            return
        known(method.apply)
        experts, theirs = Experts(layer), None if self._is_standalone else method.apply
        if theirs:
            self._check_allowed(EXPERTS, "moe_topk_select")
        replacement = ExpertsReplacement(layer, experts, theirs, report.tally_of(EXPERTS), self._verdicts)
        self._put(method, "apply", replacement, "fused_moe_layer")

    def _take_layer(self, model: Any, layer: Any) -> None:
        if self._plan.mode is Mode.SHADOW:
            return
        self._check_allowed(LAYERS, *_WITHIN_LAYERS)
        known(model.forward, *(f"{name}.forward" for name in _MODELS))
        meaning = self._plan.chosen().get(attention.OP)
        fused = FusedLayer(layer, meaning.form.label if meaning and meaning.form else None)
        if fused.experts:
            self._check_allowed(LAYERS, *_WITHIN_MIXTURES)
        replacement = LayerReplacement(
            fused, not self._is_standalone, layer.forward, report.tally_of(LAYERS), self._verdicts
        )
        self._put(layer, "forward", replacement, "fused")

    def _take_head(self, layer: Any) -> None:
        # On the CPU it runs on our product already.
        if not self._on_gpu or layer.weight.dtype == paddle.float32:
            return
        self._check_allowed(PRODUCTS)
        self._put(
            layer,
            "linear",
            HeadReplacement(layer.linear, report.tally_of(PRODUCTS), self._verdicts),
            "fused_linear",
        )

    def _take_logits(self, model: Any) -> None:
        self._check_excluded(LOGITS)
        known(model.compute_logits)
        replacement = LogitsReplacement(model, model.compute_logits, report.tally_of(LOGITS), self._verdicts)
        self._put(model, LOGITS, replacement, "fused")

    def _take_post_process(self, module: ModuleType) -> None:
        theirs = getattr(module, POST_PROCESS)
        # A draft model's load finds ours.
        if is_ours(theirs):
            return
        self._check_excluded(POST_PROCESS)
        known(theirs)
        replacement = PostProcessReplacement(module, theirs, report.tally_of(POST_PROCESS), self._verdicts)
        self._put(module, POST_PROCESS, replacement, "fused")


def take_over_models(plan: Plan) -> None:
    verdicts: Verdicts = {}

    def adapt(module: ModuleType, name: str) -> None:
        loader = getattr(module, name)
        load_model = loader.load_model

        @functools.wraps(load_model)
        def load(self: Any, fd_config: Any) -> Any:
            takeover = Takeover(plan, fd_config, verdicts)
            takeover.before_loading()
            model = load_model(self, fd_config)
            takeover.after_loading(model)
            return model

        loader.load_model = load

    for module, name in _LOADERS.items():
        after_import(f"fastdeploy.model_executor.model_loader.{module}", functools.partial(adapt, name=name))
