"""Write the Python signatures, the op reference and the table of replaced ops from the declarations.

Run it after changing a declaration. With --check it writes nothing, and fails if a file is stale.
"""

import argparse
import ast
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fastdeploy_ops._drop_in.standalone.refusals import REFUSALS
from fastdeploy_ops._library import declarations
from fastdeploy_ops._upstream.manifest import RELEASES, manifest
from fastdeploy_ops._upstream.records import RECORDS

ROOT = Path(__file__).resolve().parents[1]
WIDTH = 110
Entry = dict[str, Any]
# Each op's forms, by its name.
Ops = dict[str, list[Entry]]

MODULE_HEAD = '''\
"""{subject}. scripts/generate_api.py writes this file from their declarations."""

# fmt: off
'''

PACKAGE_HEAD = '''\
"""The ops, in one module for each family. scripts/generate_api.py writes this package."""

# fmt: off
'''

GENERATED = "<!-- scripts/generate_api.py writes this file from the declarations in custom_ops. -->"

FAMILIES = {
    "step": "Packing a batch, stopping, scheduling, blocks and the output queue",
    "speculative": "Proposing, verifying and committing guesses",
    "sampling": "Penalties, filters and samplers",
    "kv_cache": "Writing, reading, copying and quantising a paged cache",
    "attention": "Attention over a paged cache, or without one",
    "compression": "Scoring, selecting and compacting cached tokens",
    "model": "Norms, activations, rotary encoding and embeddings",
    "vision": "Images in a prompt, and their encoders",
    "quantization": "Quantising activations to fp8",
    "gemm": "Linear layers, on weights of 16 bits, fp8, int8 and int4",
    "routing": "Choosing and counting each token's experts",
    "experts": "Running a mixture of experts",
}
# What the generated functions may use, by the module that has it.
IMPORTS = (
    {"typing": ("Any", "NamedTuple", "overload")},
    {"paddle": ("Tensor",)},
    {
        "fastdeploy_ops._dispatch": ("entry_points", "op"),
        "fastdeploy_ops._forms": ("call_form", "shown_as"),
    },
)
DEFAULTS = {"int": "0", "bool": "False", "float": "0.0", "str": '""'}


def names(form: Entry) -> list[str]:
    return [param["name"] for param in form["params"]]


def annotation(param: Entry) -> str:
    if not param["dtype"]:
        return str(param["kind"])
    may_be_none = param["optional"] or param["requested_by"]
    return " | ".join(filter(None, ("Tensor", param["number"], "None" if may_be_none else "")))


def declared(form: Entry, param: Entry) -> str:
    """Keywords have defaults. So do the last optional tensors of an op that FastDeploy lacks."""
    text = f"{param['name']}: {annotation(param)}"
    rest = form["params"][form["params"].index(param) :]
    is_trailing = all(later["optional"] or later["keyword_only"] for later in rest)
    if param["keyword_only"] or (is_trailing and form["name"] not in RECORDS):
        return f"{text} = {DEFAULTS.get(param['kind'], 'None')}"
    return text


def type_text(form: Entry, param: Entry) -> str:
    is_argument = param in form["params"]
    notes = {
        f"{param['dtype'] or param['kind']} {param['shape']}".strip(): True,
        f"one of `{'`, `'.join(param['choices'])}`": param["choices"],
        "on the CPU": form["host_only"] and param["dtype"],
        "on the CPU or GPU": param["may_stay_on_host"],
        f"one {param['number']}": param["number"],
        "or None": param["optional"],
        "by keyword": param["keyword_only"] and is_argument,
        f"None without `{'` or `'.join(param['requested_by'])}`": param["requested_by"],
        "written in place": param["written"] and is_argument,
        "returned": param["returned"],
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def other_form(base: Entry, form: Entry) -> tuple[str, list[Entry]]:
    """Return a sentence about the form, and the arguments and results that the first form lacks."""
    label = form["entry"].partition("__")[2]
    labels = RECORDS[form["name"]].labels
    releases = ", ".join(release for release in labels if labels[release] == label)
    arguments = "the same arguments" if names(form) == names(base) else f"`({', '.join(names(form))})`"
    added = [param for key in ("params", "results") for param in form[key] if param not in base[key]]
    return (
        f"The form `{label}`, of FastDeploy {releases}, takes {arguments}. {' '.join(form['doc'].split())}",
        added,
    )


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
    params = [f"    {declared(form, param)}," for param in form["params"]]
    if keywords := sum(param["keyword_only"] for param in form["params"]):
        params.insert(-keywords, "    *,")
    return [f"def {form['name']}(", *params, f") -> {returns.pop() if len(returns) == 1 else 'Any'}:"]


def return_type(form: Entry) -> str:
    count = len(form["results"]) + sum(param["returned"] for param in form["params"])
    return str(form["result_class"]) or {0: "None", 1: "Tensor"}.get(count, "list[Tensor]")


def result_class(form: Entry) -> list[str]:
    name, summary = form["result_class"], f'    """What `{form["name"]}` returns."""'
    fields = [f"    {result['name']}: {annotation(result)}" for result in form["results"]]
    return [f"class {name}(NamedTuple):", summary, "", *fields]


def function(base: Entry, others: list[Entry]) -> list[str]:
    name = base["name"]
    forms = [base, *others]
    signatures = []
    for form in {tuple(names(form)): form for form in forms}.values():
        signatures.append(header(form, {return_type(same) for same in forms if names(same) == names(form)}))
    if len(signatures) == 1:
        arguments = wrapped(", ".join(names(base)) + ",", 8)
        start, end = (f'call_form("{name}", (', "), {})") if others else (f"entry_points().{name}(", ")")
        if base["result_class"]:
            start = f"{base['result_class']}._make({start}"
            end = f"{end})"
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


def module(subject: str, ops: Ops) -> str:
    lines = []
    for base, *others in ops.values():
        if base["result_class"]:
            lines += ["", "", *result_class(base)]
        lines += ["", "", *function(base, others)]
    body = "\n".join(lines)
    code = ast.walk(ast.parse(body))
    used = {node.id for node in code if isinstance(node, ast.Name)}
    groups = []
    for group in IMPORTS:
        wanted = {source: [name for name in offered if name in used] for source, offered in group.items()}
        groups.append(
            "".join(f"from {source} import {', '.join(found)}\n" for source, found in wanted.items() if found)
        )
    return MODULE_HEAD.format(subject=subject) + "\n".join(filter(None, groups)) + body + "\n"


def package(families: dict[str, Ops], ops: Ops) -> str:
    lines = []
    for family, members in sorted(families.items()):
        classes = sorted(filter(None, (forms[0]["result_class"] for forms in members.values())))
        lines += [
            f"from fastdeploy_ops._ops.{family} import (",
            *(f"    {name}," for name in (*classes, *members)),
            ")",
        ]
    lines += ["", "__all__ = [", *(f'    "{name}",' for name in ops), "]"]
    return PACKAGE_HEAD + "\n".join(lines) + "\n"


def table(form: Entry, title: str, params: list[Entry]) -> list[str]:
    rows = [f"| `{param['name']}` | {type_text(form, param)} | {param['meaning']} |" for param in params]
    return [f"| {title} | Type | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def link(form: Entry, folder: str = "") -> str:
    return f"[`{form['name']}`]({folder}{form['family']}.md#{form['name']})"


def index(families: dict[str, Ops]) -> str:
    lines = [
        "# Op reference",
        "",
        GENERATED,
        "",
        "[Calling the ops](../calling.md) explains the notation and the rules that all ops share.",
        "",
    ]
    lines += ["| Family | For | Ops |", "|---|---|---|"]
    for family, ops in families.items():
        links = ", ".join(link(forms[0]) for forms in ops.values())
        lines.append(f"| [{family}]({family}.md) | {FAMILIES[family]} | {links} |")
    return "\n".join(lines) + "\n"


def reference(family: str, ops: Ops) -> str:
    lines = [
        f"# Ops: {family}",
        "",
        GENERATED,
        "",
        f"{FAMILIES[family]}. [Calling the ops](../calling.md) explains the notation.",
        "",
    ]
    for name, (base, *others) in ops.items():
        lines += [f"## {name}", "", base["doc"], ""]
        lines += table(base, "Argument", base["params"]) + table(base, "Result", base["results"])
        for form in others:
            sentence, added = other_form(base, form)
            lines += [*wrapped(sentence, 0), "", *table(form, "Name", added)]
    return "\n".join(lines)


def not_covered() -> list[str]:
    def listed(names: Iterable[str]) -> str:
        return ", ".join(f"`{name}`" for name in names)

    lines = ["## Not covered", "", "Standalone, these configurations are refused at start-up.", ""]
    lines += ["| Configuration | Setting | It needs |", "|---|---|---|"]
    for title, setting, needed, _ in REFUSALS:
        lines.append(f"| {title} | `{setting}` | {listed(needed.split())} |")
    newest = RELEASES[-1]
    missing = listed(op for op in manifest(newest) if op not in RECORDS)
    sentence = (
        f"These ops of {newest} stay FastDeploy's under the swap. Standalone, a call of one raises an error:"
    )
    return [*lines, "", *wrapped(f"{sentence} {missing}.", 0), ""]


def coverage(ops: Ops) -> str:
    """Return the page, with its tables written anew."""
    page = (ROOT / "docs/coverage.md").read_text()
    lines = [f"| Op | {' | '.join(RELEASES)} | In shadow mode |", "|---" * (len(RELEASES) + 2) + "|"]
    for name, record in RECORDS.items():
        labels = (record.labels.get(release) for release in RELEASES)
        cells = " | ".join("" if label is None else f"`{label}`" if label else "first" for label in labels)
        shadow = f"Skipped: {record.not_shadowed}" if record.not_shadowed else "Compared"
        known = "".join(f". Recognises: {known.text}" for known in record.known_differences)
        title = link(ops[name][0], "ops/") if name in ops else f"`{name}`"
        lines.append(f"| {title} | {cells} | {shadow}{known} |")
    ours = ", ".join(link(ops[name][0], "ops/") for name in ops if name not in RECORDS)
    lines += ["", *wrapped(f"These are our own, and replace no op: {ours}.", 0), "", ""]
    return page[: page.index("| Op |")] + "\n".join([*lines[:-1], *not_covered()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    ops: Ops = {}
    internal_ops: Ops = {}
    for form in sorted(declarations().values(), key=lambda form: form["name"]):
        (internal_ops if form["internal"] else ops).setdefault(form["name"], []).append(form)
    families = {
        family: {name: forms for name, forms in ops.items() if forms[0]["family"] == family}
        for family in FAMILIES
    }
    files = {
        "fastdeploy_ops/_ops/__init__.py": package(families, ops),
        "fastdeploy_ops/_ops/internal.py": module("The package's internal ops", internal_ops),
        "docs/ops/README.md": index(families),
        "docs/coverage.md": coverage(ops),
    }
    for family, members in families.items():
        files[f"fastdeploy_ops/_ops/{family}.py"] = module(f"The ops of custom_ops/{family}", members)
        files[f"docs/ops/{family}.md"] = reference(family, members)
    for name, text in files.items():
        path = ROOT / name
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{name} is stale. Run `python scripts/generate_api.py`.")


if __name__ == "__main__":
    main()
