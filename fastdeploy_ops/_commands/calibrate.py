"""The `calibrate` command makes presses' data for a model, from a text file."""

import argparse
from pathlib import Path

from tqdm import tqdm

from fastdeploy_ops._commands.shared import add_model_arguments, load_model, positive
from fastdeploy_ops._text_files import read_text
from fastdeploy_ops.presses import ComposedPress
from fastdeploy_ops.presses._calibration import RECIPES
from fastdeploy_ops.presses._data import write_data

_SHORTEST_SAMPLE = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file of text like that which the model will serve")
    add(
        "--presses",
        nargs="+",
        choices=RECIPES,
        default=list(RECIPES),
        help="those to make data for (default: all)",
    )
    add(
        "--output",
        type=Path,
        default=Path("press-data"),
        metavar="FOLDER",
        help="gets NAME.safetensors for each (default: %(default)s)",
    )
    add(
        "--samples",
        type=positive,
        default=32,
        metavar="N",
        help="the most pieces to run (default: %(default)s)",
    )
    add("--characters", type=positive, default=2000, metavar="N", help="in a piece (default: %(default)s)")
    add_model_arguments(parser)


def samples_of(text: str, count: int, size: int) -> list[tuple[str, str]]:
    """Return pieces spread over the text, each with the quarter piece that follows it."""
    size = min(size, len(text) * 4 // 5)
    count = min(count, len(text) // (size + size // 4))
    starts = (len(text) * i // count for i in range(count))
    return [(text[at : at + size], text[at + size : at + size + size // 4]) for at in starts]


def run(options: argparse.Namespace) -> None:
    if options.characters < _SHORTEST_SAMPLE:
        raise ValueError(f"--characters: expected {_SHORTEST_SAMPLE} or more, got {options.characters}")
    text = "\n".join(line for line in read_text(options.text).splitlines() if line.strip())
    if len(text) < (least := _SHORTEST_SAMPLE * 5 // 4):
        raise ValueError(f"{options.text}: expected {least} or more characters of text, got {len(text)}")
    options.output.mkdir(parents=True, exist_ok=True)
    samples = samples_of(text, options.samples, options.characters)
    recipes = {name: RECIPES[name](len(samples)) for name in options.presses}
    llm = load_model(options)
    for context, sequel in tqdm(samples, "Reading", unit="piece"):
        for recipe in recipes.values():
            recipe.sequel = sequel
        llm.answer(context, press=ComposedPress(list(recipes.values())), max_new_tokens=0)
    for name, recipe in recipes.items():
        path = options.output / f"{name}.safetensors"
        write_data(path, name, llm.info, recipe.arrays())
        print(f"Wrote {path}")
