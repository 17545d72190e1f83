"""Record small layers as each format's own tools quantise and pack them.

    pip install torch transformers compressed-tensors gptqmodel
    pip install --no-deps auto-gptq autoawq
    python scripts/make_quantized_fixtures.py

It needs no GPU and no Paddle. A case is a checkpoint with one module, named `layer`, and the results that the
weight gives for some rows once its own tool has unpacked it.
"""

import importlib.metadata
import importlib.util
import itertools
import json
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

TARGET = Path(__file__).parents[1] / "unittests/fixtures/quantized_layers.tar.xz"
PACKAGES = "auto-gptq", "autoawq", "compressed-tensors", "gptqmodel", "transformers", "torch"


class Case(NamedTuple):
    name: str
    settings: dict[str, Any]
    tensors: dict[str, Any]
    numbers: Any  # They are [outputs, inputs].


def random_linear(outputs: int = 32, inputs: int = 256, dtype: Any = torch.float16) -> Any:
    linear = torch.nn.Linear(inputs, outputs, bias=False, dtype=dtype)
    sizes = torch.rand(outputs, 1) + torch.rand(inputs // 32).repeat_interleave(32) + 0.2
    linear.weight.data = ((torch.randn(outputs, inputs) + torch.randn(outputs, 1) / 2) * sizes / 16).to(dtype)
    return linear.requires_grad_(False)


def gptq_rounded(bits: int, group_size: int, is_symmetric: bool, positive: slice) -> tuple[Any, ...]:
    """Return a layer that is rounded by GPTQ's rule, with its scales, zero points and each input's group.

    The `positive` outputs get zero points of 0, which the first format cannot store as it does the others.
    """
    from auto_gptq.quantization.quantizer import Quantizer

    linear, quantizer, scales, zeros = random_linear(), Quantizer(), [], []
    linear.weight[positive] = linear.weight[positive].abs()
    size = linear.in_features if group_size == -1 else group_size
    quantizer.configure(bits, perchannel=True, sym=is_symmetric)
    for group in linear.weight.split(size, 1):
        quantizer.find_params(group.float(), weight=True)
        quantizer.scale = quantizer.scale.half().float()
        group[:] = quantizer.quantize(group.float())
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return linear, torch.cat(scales, 1), torch.cat(zeros, 1), torch.arange(256, dtype=torch.int32) // size


def auto_gptq_cases() -> Iterator[Case]:
    # The package's own start needs an older Transformers. Its quantiser and its layers do not.
    spec = importlib.util.find_spec("auto_gptq")
    assert spec and spec.submodule_search_locations
    sys.modules["auto_gptq"] = package = ModuleType("auto_gptq")
    package.__path__ = [*spec.submodule_search_locations]
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    for bits, size, sym in ((4, 128, True), (4, 64, False), (4, -1, False), (4, 32, True), (8, 128, False)):
        # It keeps a 0 only in the last place of a word.
        rounded = gptq_rounded(bits, size, sym, slice(7, None, 8))
        layer = QuantLinear(bits, size, 256, 32, bias=True)
        layer.pack(*rounded)
        settings = {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": size,
            "sym": sym,
            "desc_act": size == -1,
        }
        tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        numbers = layer.float()(torch.eye(256)).T
        yield Case(f"auto-gptq {bits} {size} {'sym' if sym else 'asym'}", settings, tensors, numbers)


def gptqmodel_cases() -> Iterator[Case]:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import FORMAT, QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    kinds = (4, 128, False), (4, 256, True), (8, 64, False), (8, -1, True)
    for format, (bits, size, sym) in itertools.product((FORMAT.GPTQ, FORMAT.GPTQ_V2), kinds):
        config = QuantizeConfig(
            bits=bits, group_size=size, sym=sym, desc_act=False, format=format, offload_to_disk=False
        )
        config.meta_set_versionable("quantizer", [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"])
        layer = TorchLinear(
            bits=bits, group_size=size, sym=sym, desc_act=False, in_features=256, out_features=32, bias=False
        )
        layer.pack_original(*gptq_rounded(bits, size, sym, slice(None, None, 3)))
        layer.post_init()
        stored_scales, layer.scales = layer.scales, layer.scales.float()
        numbers, layer.scales = layer.dequantize_weight().T, stored_scales
        if format == FORMAT.GPTQ:
            convert_gptq_v2_to_v1_format_module(layer, config)
        name = f"gptqmodel {format.value} {bits} {size} {'sym' if sym else 'asym'}"
        yield Case(name, config.to_dict(), layer.state_dict(), numbers)


def awq_cases() -> Iterator[Case]:
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    for size in (128, 64, 32):
        linear, quantizer = random_linear(), SimpleNamespace(group_size=size, zero_point=True, w_bit=4)
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, linear.weight.data)
        layer = WQLinear_GEMM.from_linear(linear, 4, size, False, scales.T.contiguous(), zeros.T.contiguous())
        numbers = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size).T
        yield Case(
            f"autoawq {size}",
            AwqConfig(q_group_size=size).to_transformers_dict(),
            layer.state_dict(),
            numbers,
        )


def transformers_cases() -> Iterator[Case]:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    blocks: dict[str, Any] = {"blocks": (128, 128), "tensor": None}
    for name, block in blocks.items():
        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
        packed = Fp8Quantize(owner).convert({"layer.weight": random_linear(256 if block else 32).weight})
        tensors = {key.removeprefix("layer."): tensor for key, tensor in packed.items()}
        numbers = Fp8Dequantize(owner)._dequantize_one(tensors["weight"], tensors["weight_scale_inv"])
        yield Case(f"transformers fp8 {name}", owner.quantization_config.to_dict(), tensors, numbers)


def compressed_tensors_case(
    name: str, shape: tuple[int, int], weights: dict[str, Any], rows: Any = None
) -> Case:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    layer = random_linear(*shape, torch.bfloat16)
    model = torch.nn.ModuleDict({"layer": layer})
    group = {"targets": ["re:.*lay.r$"], "weights": weights, "input_activations": rows}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    # LLM Compressor's observers would find the ranges.
    arguments = layer.quantization_scheme.weights
    height, width = arguments.block_structure or (
        shape[0] if arguments.strategy == "tensor" else 1,
        arguments.group_size or shape[1],
    )
    blocks = [band.split(width, 1) for band in layer.weight.split(height)]
    ranges = (
        torch.tensor([[end(block) for block in band] for band in blocks]) for end in (torch.min, torch.max)
    )
    for target, values in zip(
        ("weight_scale", "weight_zero_point"), calculate_qparams(*ranges, arguments), strict=True
    ):
        getattr(layer, target).data.copy_(values.reshape(getattr(layer, target).shape))
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.01)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    layer.weight_scale.data = layer.weight_scale.data.float()
    compressor.decompress_model(model)
    return Case(f"compressed-tensors {name}", settings, tensors, layer.weight)


def compressed_tensors_cases() -> Iterator[Case]:
    for bits, size, sym in (
        (4, 128, True),
        (4, 128, False),
        (4, 32, False),
        (4, None, False),
        (8, None, True),
        (8, 64, False),
    ):
        weights = {
            "num_bits": bits,
            "symmetric": sym,
            "group_size": size,
            "strategy": "group" if size else "channel",
        }
        yield compressed_tensors_case(f"{bits} {size or -1} {'sym' if sym else 'asym'}", (32, 256), weights)
    fp8 = {"num_bits": 8, "type": "float"}
    dynamic = fp8 | {"strategy": "token", "dynamic": True}
    yield compressed_tensors_case("fp8 tensor", (32, 256), fp8, fp8)
    yield compressed_tensors_case("fp8 channel", (32, 256), fp8 | {"strategy": "channel"}, dynamic)
    yield compressed_tensors_case("fp8 weights only", (32, 256), fp8 | {"strategy": "channel"})
    blocks = fp8 | {"strategy": "block", "block_structure": [128, 128]}
    yield compressed_tensors_case("fp8 blocks", (144, 160), blocks, dynamic)


def main() -> None:
    from safetensors.torch import save_file

    torch.manual_seed(0)
    makers = auto_gptq_cases, gptqmodel_cases, awq_cases, transformers_cases, compressed_tensors_cases
    with tempfile.TemporaryDirectory() as top, tarfile.open(TARGET, "w:xz") as archive:
        for case in (case for cases in makers for case in cases()):
            folder = Path(top, case.name)
            folder.mkdir()
            (folder / "quantization.json").write_text(json.dumps(case.settings))
            save_file(
                {f"layer.{name}": t.contiguous() for name, t in case.tensors.items()},
                folder / "model.safetensors",
            )
            rows = torch.randn(2, case.numbers.shape[1]).sign()
            results = (rows.double() @ case.numbers.double().T).float()
            save_file({"rows": rows, "results": results}, folder / "results.safetensors")
            archive.add(folder, case.name)
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES))


if __name__ == "__main__":
    main()
