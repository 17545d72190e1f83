"""What the commands that load a model have in common."""

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import paddle

from fastdeploy_ops._library import library

if TYPE_CHECKING:
    from fastdeploy_ops.engine import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)"
    )
    parser.add_argument("--device", help="cpu, gpu or gpu:N (default: Paddle's)")


def load_model(options: argparse.Namespace, **limits: Any) -> "LLM":
    from fastdeploy_ops.engine import LLM

    # Importing Paddle makes the root logger show every HTTP request.
    logging.getLogger().setLevel(logging.WARNING)
    if options.device:
        paddle.set_device(options.device)
    library()  # A build then shows before the download, and is not timed.
    return LLM(options.model, **limits)


def read_text(path: Path) -> str:
    """With any line ends, and with or without a byte-order mark."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: expected UTF-8 text. Save the file in that encoding."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path}: expected UTF-8 text, got zero bytes, as in UTF-16 or a binary file")
    return text
