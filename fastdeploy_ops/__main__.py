"""The command line: `python -m fastdeploy_ops`."""

import argparse
import os
import re
import runpy
import signal
import sys
from pathlib import Path

from fastdeploy_ops import BuildError, __version__, install
from fastdeploy_ops._checks import suggestion
from fastdeploy_ops._commands import calibrate, convert, generate, needle
from fastdeploy_ops._commands.demo import run_demo
from fastdeploy_ops._commands.doctor import run_doctor
from fastdeploy_ops._commands.shared import positive
from fastdeploy_ops._drop_in.dumps import replay
from fastdeploy_ops._drop_in.prebuild import WEIGHT_FORMATS, load_server_families
from fastdeploy_ops._host_ops.named_files import SERVER_VARIABLE

_WITH_A_MODEL = {
    "generate": (generate, "stream a language model's reply to a prompt"),
    "convert": (convert, "write a Llama checkpoint as a Qwen2 one, which FastDeploy can serve"),
    "calibrate": (calibrate, "make presses' data for a model, from a text file"),
    "needle": (needle, "measure presses' accuracy and memory on a retrieval task"),
}


def _run_program(parser: argparse.ArgumentParser, words: list[str]) -> None:
    as_module = words[:1] == ["-m"]
    if as_module:
        words = words[1:]
    if not words:
        parser.error("expected FILE or -m MODULE")
    if not as_module and not Path(words[0]).exists():
        parser.error(f"no such file: {words[0]}")
    # The server's processes then find these in the cache.
    load_server_families()
    os.environ.pop(SERVER_VARIABLE, None)  # Each run is another server, with its own shared caches.
    sys.argv = words
    if not as_module:
        sys.path[0] = str(Path(words[0]).resolve().parent)
    try:
        install()
    except ValueError as error:
        sys.exit(str(error))
    if as_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


def _run_replay(path: Path) -> bool:
    try:
        found = replay(path)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(str(error))
    print("\n".join(f"'{name}' {text}" for name, text in found.items()) or "Ours gives FastDeploy's outcome.")
    return not found


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The whole one, and each command's."""
    parser = argparse.ArgumentParser(prog="python -m fastdeploy_ops")
    parser.add_argument("--version", action="version", version=f"fastdeploy-ops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _WITH_A_MODEL.items():
        module.add_arguments(commands.add_parser(name, help=summary))
    doctor = commands.add_parser(
        "doctor", help="build and check the install, and show what would be swapped into FastDeploy"
    )
    doctor.add_argument(
        "--quantization", nargs="+", default=[], choices=WEIGHT_FORMATS, help="also build these GPU kernels"
    )
    commands.add_parser("replay", help="run a call that shadow mode saved").add_argument(
        "file", type=Path, help="a .npz from FASTDEPLOY_OPS_SHADOW_DUMP"
    )
    demo = commands.add_parser("demo", help="check and time one speculative step")
    demo.add_argument("--batch", type=positive, default=32, help="slots in the step (default: 32)")
    demo.add_argument("--vocab", type=positive, default=151_936, help="vocabulary size (default: 151936)")
    commands.add_parser(
        "run",
        help="run a program, such as FastDeploy's server, with these ops in all its processes",
        usage="%(prog)s (FILE | -m MODULE) [ARGUMENT ...]",
    )
    return parser, commands.choices


def main(words: list[str]) -> None:
    parser, commands = _parsers()
    # Everything after the program's name is the program's own.
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        return _run_program(commands["run"], words[1:])
    options, unknown = parser.parse_known_args(words)
    if unknown:
        command = commands[options.command]
        nearest = suggestion(unknown[0].partition("=")[0], re.findall(r"--[\w-]+", command.format_help()))
        command.error(f"unrecognized arguments: {' '.join(unknown)}{nearest}")
    if options.command in _WITH_A_MODEL:
        try:
            _WITH_A_MODEL[options.command][0].run(options)
        except BrokenPipeError:
            raise
        except (ModuleNotFoundError, OSError, ValueError) as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
    elif options.command == "doctor":
        sys.exit(0 if run_doctor(options.quantization) else 1)
    elif options.command == "replay":
        sys.exit(0 if _run_replay(options.file) else 1)
    else:
        sys.exit(0 if run_demo(options.batch, options.vocab) else 1)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except BuildError as error:
        sys.exit(str(error))
