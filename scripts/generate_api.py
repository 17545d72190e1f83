"""Write the Python signatures and the op reference from the C++ declarations.

Run it after changing a declaration. With --check it writes nothing, and fails if either file is stale.
"""

import argparse
import sys
import textwrap
from pathlib import Path
from typing import Any

from fastdeploy_ops._library import declarations

ROOT = Path(__file__).resolve().parents[1]
WIDTH = 110
Entry = dict[str, Any]

MODULE_HEAD = '''\
"""The ops. scripts/generate_api.py writes this file from the declarations in custom_ops/ops."""

# fmt: off
from typing import Any, overload

from paddle import Tensor

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._forms import call_form, shown_as
'''

REFERENCE_HEAD = """\
# Op reference

<!-- scripts/generate_api.py writes this file from the declarations in custom_ops/ops. -->

[Calling the ops](calling.md) explains the notation and the rules that all ops share.
"""


def names(form: Entry) -> list[str]:
    return [param["name"] for param in form["params"]]


def annotation(param: Entry) -> str:
    if not param["dtype"]:
        return str(param["kind"])
    return "Tensor | None" if param["optional"] else "Tensor"


def type_text(form: Entry, param: Entry) -> str:
    notes = [f"{param['dtype'] or param['kind']} {param['shape']}".strip()]
    notes += ["on the CPU"] * (form["host_only"] and bool(param["dtype"]))
    notes += ["on the CPU or GPU"] * param["may_stay_on_host"] + ["or None"] * param["optional"]
    notes += ["written in place"] * (param["written"] and param in form["params"])
    return ", ".join(notes + ["returned"] * param["returned"])


def other_form(base: Entry, form: Entry) -> tuple[str, list[Entry]]:
    """Return a sentence about the form, and the arguments and results that the 2.3 form lacks."""
    condition = f' with the upstream version "{form["version"]}"' if form["version"] else ""
    arguments = "the same arguments" if names(form) == names(base) else f"`({', '.join(names(form))})`"
    own = [param for key in ("params", "results") for param in form[key] if param not in base[key]]
    return f"Also takes {arguments}{condition}. {' '.join(form['doc'].split())}", own


def wrapped(text: str, indent: int, hanging: int = 0) -> list[str]:
    margin = " " * indent
    return textwrap.wrap(
        text, WIDTH, initial_indent=margin, subsequent_indent=margin + " " * hanging, break_on_hyphens=False
    )


def docstring(base: Entry, others: list[Entry]) -> list[str]:
    def section(form: Entry, title: str, params: list[Entry]) -> list[str]:
        items = (f"{param['name']}: {type_text(form, param)}. {param['meaning']}" for param in params)
        return ["", *wrapped(title, 4), *(line for item in items for line in wrapped(item, 8, hanging=4))]

    summary, *paragraphs = base["doc"].split("\n\n")
    lines = wrapped(f'"""{summary}', 4)
    for paragraph in paragraphs:
        lines += ["", *wrapped(paragraph, 4)]
    lines += section(base, "Args:", base["params"])
    if base["results"]:
        lines += section(base, "Returns:", base["results"])
    for form in others:
        lines += section(form, *other_form(base, form))
    return [*lines, '    """']


def header(form: Entry, returns: set[str]) -> list[str]:
    params = (f"    {param['name']}: {annotation(param)}," for param in form["params"])
    return [f"def {form['name']}(", *params, f") -> {returns.pop() if len(returns) == 1 else 'Any'}:"]


def return_type(form: Entry) -> str:
    count = len(form["results"]) + sum(param["returned"] for param in form["params"])
    return {0: "None", 1: "Tensor"}.get(count, "list[Tensor]")


def function(base: Entry, others: list[Entry]) -> list[str]:
    name, forms = base["name"], [base, *others]
    signatures = []
    for form in {tuple(names(form)): form for form in forms}.values():
        signatures.append(header(form, {return_type(same) for same in forms if names(same) == names(form)}))
    if len(signatures) == 1:
        arguments = wrapped(", ".join(names(base)) + ",", 8)
        start, end = (f'call_form("{name}", (', "), {})") if others else (f"entry_points().{name}(", ")")
        return [
            "@op",
            *signatures[0],
            *docstring(base, others),
            f"    return {start}",
            *arguments,
            f"    {end}",
        ]
    return [
        *(line for signature in signatures for line in ("@overload", *signature, "    ...")),
        "@op",
        '@shown_as("""',
        *wrapped(" ".join(names(base)), 4),
        '""")',
        f"def {name}(*arguments: Any, **keywords: Any) -> Any:",
        *docstring(base, others),
        f'    return call_form("{name}", arguments, keywords)',
    ]


def module(ops: dict[str, list[Entry]]) -> str:
    lines = [MODULE_HEAD, "__all__ = [", *(f'    "{name}",' for name in ops), "]"]
    for base, *others in ops.values():
        lines += ["", "", *function(base, others)]
    return "\n".join(lines) + "\n"


def table(form: Entry, title: str, params: list[Entry]) -> list[str]:
    rows = [f"| `{param['name']}` | {type_text(form, param)} | {param['meaning']} |" for param in params]
    return [f"| {title} | Type | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def reference(ops: dict[str, list[Entry]]) -> str:
    lines = [REFERENCE_HEAD]
    for name, (base, *others) in ops.items():
        lines += [f"## {name}", "", base["doc"], ""]
        lines += table(base, "Argument", base["params"]) + table(base, "Result", base["results"])
        for form in others:
            sentence, own = other_form(base, form)
            lines += [*wrapped(sentence, 0), "", *table(form, "Name", own)]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    ops: dict[str, list[Entry]] = {}
    for form in sorted(declarations().values(), key=lambda form: form["name"]):
        ops.setdefault(form["name"], []).append(form)
    for name, text in (("fastdeploy_ops/_ops.py", module(ops)), ("docs/ops.md", reference(ops))):
        if not check:
            (ROOT / name).write_text(text)
        elif (ROOT / name).read_text() != text:
            sys.exit(f"{name} is stale. Run `python scripts/generate_api.py`.")


if __name__ == "__main__":
    main()
