"""Write the Python signatures, the op reference and the table of replaced ops from the declarations.

Run it after changing a declaration. With --check it writes nothing, and fails if a file is stale.
"""

import argparse
import sys
import textwrap
from pathlib import Path
from typing import Any

from fastdeploy_ops._drop_in.plan import is_confirmed
from fastdeploy_ops._drop_in.upstream import OPS
from fastdeploy_ops._library import declarations

ROOT = Path(__file__).resolve().parents[1]
WIDTH = 110
Entry = dict[str, Any]

MODULE_HEAD = '''\
"""The ops. scripts/generate_api.py writes this file from the declarations in custom_ops/ops."""

# fmt: off
from typing import Any, NamedTuple, overload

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
    may_be_none = param["optional"] or param["requested_by"]
    return " | ".join(filter(None, ("Tensor", param["number"], "None" if may_be_none else "")))


def declared(param: Entry) -> str:
    default = {"int": "0", "bool": "False"}.get(param["kind"], "None")
    return f"{param['name']}: {annotation(param)}" + (f" = {default}" if param["keyword_only"] else "")


def type_text(form: Entry, param: Entry) -> str:
    notes = [f"{param['dtype'] or param['kind']} {param['shape']}".strip()]
    notes += ["on the CPU"] * (form["host_only"] and bool(param["dtype"]))
    notes += ["on the CPU or GPU"] * param["may_stay_on_host"] + [f"one {param['number']}"] * bool(
        param["number"]
    )
    notes += ["or None"] * param["optional"] + ["by keyword"] * (
        param["keyword_only"] and param in form["params"]
    )
    notes += [f"None without `{'` or `'.join(param['requested_by'])}`"] * bool(param["requested_by"])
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
    params = [f"    {declared(param)}," for param in form["params"]]
    if keywords := sum(param["keyword_only"] for param in form["params"]):
        params.insert(-keywords, "    *,")
    return [f"def {form['name']}(", *params, f") -> {returns.pop() if len(returns) == 1 else 'Any'}:"]


def return_type(form: Entry) -> str:
    count = len(form["results"]) + sum(param["returned"] for param in form["params"])
    return str(form["result_class"]) or {0: "None", 1: "Tensor"}.get(count, "list[Tensor]")


def result_class(form: Entry) -> list[str]:
    fields = (f"    {result['name']}: {annotation(result)}" for result in form["results"])
    return [
        f"class {form['result_class']}(NamedTuple):",
        f'    """What `{form["name"]}` returns."""',
        "",
        *fields,
    ]


def function(base: Entry, others: list[Entry]) -> list[str]:
    name, forms = base["name"], [base, *others]
    signatures = []
    for form in {tuple(names(form)): form for form in forms}.values():
        signatures.append(header(form, {return_type(same) for same in forms if names(same) == names(form)}))
    if len(signatures) == 1:
        arguments = wrapped(", ".join(names(base)) + ",", 8)
        start, end = (f'call_form("{name}", (', "), {})") if others else (f"entry_points().{name}(", ")")
        if base["result_class"]:
            start, end = f"{base['result_class']}._make({start}", f"{end})"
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
        lines += ["", "", *result_class(base)] * bool(base["result_class"])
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


def coverage(ops: dict[str, list[Entry]]) -> str:
    """The page, with its first section written anew."""
    page = (ROOT / "docs/coverage.md").read_text()
    lines = ["| Op | Swapped in 2.4 and 2.5 | In shadow mode |", "|---|---|---|"]
    for name, known in OPS.items():
        shadow = f"Skipped: {known.uncompared}" if known.uncompared else "Compared"
        label = f". Label: {known.difference}" * bool(known.difference)
        later = "Yes" if is_confirmed(name, "2.5") else "No"
        lines.append(f"| [`{name}`](ops.md#{name}) | {later} | {shadow}{label} |")
    own = ", ".join(f"[`{name}`](ops.md#{name})" for name in ops if name not in OPS)
    lines += ["", *wrapped(f"These are our own, and are never swapped in: {own}.", 0), "", ""]
    return page[: page.index("| Op |")] + "\n".join(lines) + page[page.index("## Not covered") :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    ops: dict[str, list[Entry]] = {}
    for form in sorted(declarations().values(), key=lambda form: form["name"]):
        ops.setdefault(form["name"], []).append(form)
    for name, text in (
        ("fastdeploy_ops/_ops.py", module(ops)),
        ("docs/ops.md", reference(ops)),
        ("docs/coverage.md", coverage(ops)),
    ):
        if not check:
            (ROOT / name).write_text(text)
        elif (ROOT / name).read_text() != text:
            sys.exit(f"{name} is stale. Run `python scripts/generate_api.py`.")


if __name__ == "__main__":
    main()
