"""This module multiplies by the weights of FastDeploy's layers, as they are stored.

A layer's parameters are looked up in each call, since FastDeploy can put new ones in their place.
"""

from collections.abc import Hashable
from typing import Any

import paddle
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._drop_in.model import machete
from fastdeploy_ops._drop_in.model.rows import output_rows
from fastdeploy_ops._upstream.methods import UnknownError, known
from fastdeploy_ops._weight_only import FIRST_ARCH

PACKED_FORMATS = {"weight_only_int8": "int8", "weight_only_int4": "int4"}
_FP8_BLOCK = [128, 128]


def refuse_unless(layer: Any, **expected: Any) -> None:
    """An attribute that the layer's release lacks counts as expected."""
    for name, value in expected.items():
        found = getattr(layer, name, value)
        if paddle.is_tensor(found) or found != value:
            shown = "a tensor" if paddle.is_tensor(found) else repr(found)
            raise UnknownError(f"{type(layer).__name__}.{name} is {shown}")


def _check_blocks(config: Any) -> None:
    refuse_unless(config, weight_block_size=_FP8_BLOCK, deepgemm_scale_ue8m0=False)


def _traits(*tensors: Tensor | None) -> Hashable:
    return tuple(tensor is not None and (tensor.dtype, *tensor.shape) for tensor in tensors)


class Product:
    """A product stands for the method with which one linear layer multiplies and adds its bias.

    Attributes:
        method: The name of FastDeploy's method. It is empty if ours has its place already.
        format: As `fused_linear` takes it.
        has_blocks: The weight is fp8, with a scale for each block.
    """

    def __init__(self, layer: Any) -> None:
        self._parameters = layer._parameters
        self._view: Tensor | None = None
        self._scales, self.has_blocks = "weight_scale", False
        apply = type(layer.quant_method).apply
        self.method = "" if is_ours(apply) else known(apply)
        config: Any = getattr(layer.quant_method, "quant_config", None)
        self.is_machete = self.method == "MacheteWeightOnlyLinearMethod.apply"
        if not self.method:
            self.format = ""
        elif self.method == "UnquantizedLinearMethod.apply":
            self.format = "columns"
        elif self.method == "WFP8AFP8LinearMethod.apply":
            self.format = "fp8"
        elif self.method == "BlockWiseFP8LinearMethod.apply":
            _check_blocks(config)
            self.format, self._scales, self.has_blocks = "fp8", "weight_scale_inv", True
        else:
            self.format = PACKED_FORMATS[config.algo]
            if self.is_machete and not machete.is_replaced():
                raise UnknownError("the weight has Machete's layout")
            if (config.weight_only_linear_arch or FIRST_ARCH) < FIRST_ARCH:
                raise UnknownError("the weight has the layout of sm_70")

    @property
    def weight(self) -> Tensor:
        weight = self._parameters["weight"]
        if self.is_machete:
            # Making a view takes longer than the product's call.
            if self._view is None or self._view.data_ptr() != weight.data_ptr():
                self._view = machete.packed_view(weight, self.format)
            return self._view
        return weight if self.format else output_rows(weight)

    @property
    def scales(self) -> Tensor | None:
        return self._parameters.get(self._scales)  # type: ignore[no-any-return]

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[0 if self.format == "columns" else 1])

    def configuration(self) -> Hashable:
        return self.format, _traits(self.weight, self.scales, self._parameters.get("bias"))

    def __call__(self, x: Tensor) -> Tensor:
        bias = self._parameters.get("bias")
        out: Tensor = entry_points().fused_linear(
            x, self.weight, bias, None, 0.0, False, None, self.format, self.scales, None
        )
        return out

    def in_layer(
        self,
        x: Tensor,
        norm_weight: Tensor | None = None,
        epsilon: float = 0.0,
        gated: bool = False,
        residual: Tensor | None = None,
        next_weight: Tensor | None = None,
    ) -> Tensor:
        """In a forward pass, nothing writes the weights."""
        first = x, self.weight, self._parameters.get("bias"), norm_weight, epsilon, gated, residual
        out: Tensor = entry_points().layer_linear(*first, self.format, self.scales, None, next_weight, True)
        return out


class Experts:
    """This class stands for the method with which a `FusedMoE` routes its tokens and runs its experts."""

    def __init__(self, layer: Any) -> None:
        self._layer, method = layer, layer.quant_method
        refuse_unless(layer, ep_size=1, with_bias=False, activation="swiglu", enable_routing_replay=False)
        if layer.topk_method == "noaux_tc":
            raise UnknownError("the experts are chosen in groups")
        apply = known(type(method).apply)
        if apply == "MoEMethodBase.apply":
            known(method.apply_tp, "CutlassMoEMethod.apply_tp")
            known(method.compute_ffn)
            if method.moe_quant_type not in ("w16a16", *PACKED_FORMATS):
                raise UnknownError(f"the experts are {method.moe_quant_type}")
            self.format = PACKED_FORMATS.get(method.moe_quant_type, "")
        else:
            self.format = "fp8"
            if apply == "BlockWiseFP8MoEMethod.apply":
                _check_blocks(method.quant_config)

    def _tensors(self) -> list[Tensor | None]:
        """These are both weights, and then both scales."""
        method = self._layer.quant_method
        names = *method.added_weight_attrs, *method.added_scale_attrs
        return [*map(self._layer._parameters.get, names)]

    def configuration(self) -> Hashable:
        return self.format, self._layer.top_k, _traits(*self._tensors(), self._layer.gate_correction_bias)

    def block(
        self,
        x: Tensor,
        router: Tensor,
        norm_weight: Tensor | None = None,
        epsilon: float = 0.0,
        shared: tuple[Product, ...] = (),
    ) -> Tensor:
        """Do the work of the router's layer too, and of any norm and shared MLP."""
        gate_up, down, *scales = self._tensors()
        of_shared: tuple[Any, ...] = "", None, None, None, None
        if shared:
            first, second = shared
            of_shared = first.format, first.weight, second.weight, first.scales, second.scales
        bias, top_k = self._layer.gate_correction_bias, self._layer.top_k
        out: Tensor = entry_points().moe_block(
            x, norm_weight, epsilon, router, bias, top_k, gate_up, down, self.format, *scales, *of_shared
        )
        return out

    def __call__(self, x: Tensor, gate: Any) -> Tensor:
        gate_up, down, gate_up_scales, down_scales = self._tensors()
        logits = gate(x.astype(gate.weight.dtype)).astype("float32")
        out: Tensor = entry_points().fused_moe_layer(
            x,
            logits,
            gate_up,
            down,
            self._layer.top_k,
            self._layer.gate_correction_bias,
            False,
            None,
            self.format,
            gate_up_scales,
            down_scales,
            None,
            None,
        )
        return out
