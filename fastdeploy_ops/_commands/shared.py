"""The commands that load a model share these options and steps."""

import argparse
import logging
import sys
from typing import TYPE_CHECKING, Any

import paddle

from fastdeploy_ops._build.target import OLDEST_ARCHITECTURE, local_architectures
from fastdeploy_ops._library import load_parts

if TYPE_CHECKING:
    from fastdeploy_ops.engine import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--revision", help="the branch, tag or commit of a Hugging Face name")
    parser.add_argument(
        "--quantization",
        choices=["wint8", "wint4", "fp8"],
        help="quantise the weights as they load (default: run them as they are stored)",
    )
    parser.add_argument("--device", help="cpu, gpu or gpu:N (default: the GPU if there is one)")


def default_device() -> str:
    """Return Paddle's device, which is the GPU if there is one, unless that is too old."""
    device = paddle.get_device()
    if device == "cpu" or local_architectures():
        return device
    print(f"The GPU is older than sm_{OLDEST_ARCHITECTURE}, so this run uses the CPU.", file=sys.stderr)
    return "cpu"


def load_model(options: argparse.Namespace, **keywords: Any) -> "LLM":
    from fastdeploy_ops.engine import LLM
    from fastdeploy_ops.engine._models.quantizing import QUANTIZATIONS

    # Importing Paddle makes the root logger show every HTTP request.
    logging.getLogger().setLevel(logging.WARNING)
    paddle.set_device(options.device or default_device())
    # The build then shows before the download, and is not timed.
    load_parts("sampling", "attention", "gemm")
    if paddle.get_device() != "cpu":
        load_parts("gemm/rows", "gemm/chain")
        if options.quantization:
            load_parts(f"gemm/{QUANTIZATIONS[options.quantization][0]}")
    model = DEFAULT_MODEL if options.model is None else options.model
    return LLM(model, revision=options.revision, quantization=options.quantization, **keywords)
