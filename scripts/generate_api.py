"""Write the Python signatures and the op reference from the C++ declarations.

Run it after changing a declaration. With --check it writes nothing, and fails if either file is stale.
"""

import argparse
import sys
import textwrap
from pathlib import Path
from typing import Any

from fastdeploy_ops._library import library

ROOT = Path(__file__).resolve().parents[1]
WIDTH = 110
Entry = dict[str, Any]

MODULE_HEAD = '''\
"""The ops. scripts/generate_api.py writes this file from the declarations in custom_ops/ops."""

# fmt: off
from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
'''

REFERENCE_HEAD = """\
# Op reference

<!-- scripts/generate_api.py writes this file from the declarations in custom_ops/ops. -->

[Calling the ops](calling.md) explains the notation and the rules that all ops share.
"""


def annotation(param: Entry) -> str:
    if not param["dtype"]:
        return str(param["kind"])
    return "Tensor | None" if param["optional"] else "Tensor"


def type_text(param: Entry) -> str:
    if not param["dtype"]:
        return f"{param['kind']} {param['shape']}".strip()
    notes = [f"{param['dtype']} {param['shape']}"]
    notes += ["CPU or GPU"] * (param["kind"] == "cell") + ["or None"] * param["optional"]
    return ", ".join(notes)


def wrapped(text: str, indent: int, hanging: int = 4) -> list[str]:
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_on_hyphens=False,
    )


def docstring(declaration: Entry) -> list[str]:
    summary, *paragraphs = declaration["doc"].split("\n\n")
    lines = wrapped(f'"""{summary}', 4, hanging=0)
    for paragraph in paragraphs:
        lines += ["", *wrapped(paragraph, 4, hanging=0)]
    for title, key in (("Args", "params"), ("Returns", "results")):
        lines += ["", f"    {title}:"] * bool(declaration[key])
        for param in declaration[key]:
            in_place = ", written in place" if param["written"] and key == "params" else ""
            lines += wrapped(f"{param['name']}: {type_text(param)}{in_place}. {param['meaning']}", 8)
    return [*lines, '    """']


def function(declaration: Entry) -> list[str]:
    name, params = declaration["name"], declaration["params"]
    returns = {0: "None", 1: "Tensor"}.get(len(declaration["results"]), "list[Tensor]")
    return [
        "@op",
        f"def {name}(",
        *(f"    {param['name']}: {annotation(param)}," for param in params),
        f") -> {returns}:",
        *docstring(declaration),
        f"    return entry_points().{name}(",
        *wrapped(", ".join(param["name"] for param in params), 8, hanging=0),
        "    )",
    ]


def module(declarations: list[Entry]) -> str:
    lines = [MODULE_HEAD, "__all__ = [", *(f'    "{entry["name"]}",' for entry in declarations), "]"]
    for declaration in declarations:
        lines += ["", "", *function(declaration)]
    return "\n".join(lines) + "\n"


def reference(declarations: list[Entry]) -> str:
    lines = [REFERENCE_HEAD]
    for declaration in declarations:
        lines += [f"## {declaration['name']}", "", declaration["doc"], ""]
        for title, key in (("Argument", "params"), ("Result", "results")):
            if not declaration[key]:
                continue
            lines += [f"| {title} | Type | Meaning |", "|---|---|---|"]
            for param in declaration[key]:
                in_place = ", **written in place**" if param["written"] and key == "params" else ""
                lines.append(f"| `{param['name']}` | {type_text(param)}{in_place} | {param['meaning']} |")
            lines.append("")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    declarations = sorted(library().describe(), key=lambda entry: entry["name"])
    for name, text in (
        ("fastdeploy_ops/_ops.py", module(declarations)),
        ("docs/ops.md", reference(declarations)),
    ):
        if not check:
            (ROOT / name).write_text(text)
        elif (ROOT / name).read_text() != text:
            sys.exit(f"{name} is stale. Run `python scripts/generate_api.py`.")


if __name__ == "__main__":
    main()
