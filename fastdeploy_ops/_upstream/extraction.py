"""This module reads the CUDA ops' names, parameters and result counts from a FastDeploy checkout."""

import ast
import re
from pathlib import Path
from typing import Any

Entry = dict[str, Any]


def _cuda_sources(custom_ops: Path) -> list[Path]:
    """The build script lists other vendors' sources too, which register ops under the same names."""
    script = ast.parse((custom_ops / "setup_ops.py").read_text())
    branch = next(
        node
        for node in ast.walk(script)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "paddle.is_compiled_with_cuda()"
    )
    paths: set[Path] = set()
    for node in (node for statement in branch.body for node in ast.walk(statement)):
        match node:
            case ast.Constant(str(name)) if name.startswith("gpu_ops/") and name.endswith((".cu", ".cc")):
                paths.add(custom_ops / name)
            case ast.Call(ast.Name("find_end_files"), [ast.Constant(str(folder)), ast.Constant(str(suffix))]):
                paths.update((custom_ops / folder).rglob(f"*{suffix}"))
    return sorted(path for path in paths if path.exists())


def _without_comments(path: Path) -> str:
    text = path.read_text(errors="replace")
    return re.sub(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', lambda found: found[1] or "", text, flags=re.S)


def _split_list(text: str) -> list[str]:
    """Split at the commas that are outside all brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "(<{[") - (character in ")>}]")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item.strip()]


def _registrations(text: str) -> dict[str, Entry]:
    """A registered op takes its inputs and then its attributes, and returns its outputs."""

    def names(registration: str, part: str) -> list[str]:
        listed = re.search(rf"\.{part}\(\s*\{{(.*?)\}}\s*\)", registration, re.S)
        return [name.lower() for name in re.findall(r'"(\w+)[^"]*"', listed[1])] if listed else []

    found = {}
    for op, registration in re.findall(r"^PD_BUILD_(?:STATIC_)?OP\((\w+)\)(.*?);", text, re.S | re.M):
        parameters = names(registration, "Inputs") + names(registration, "Attrs")
        results = len(names(registration, "Outputs"))
        found[op] = {"parameters": parameters, "results": results, "registered": parameters}
    return found


def _result_count(return_type: str, function: str, text: str) -> int | None:
    """Return None if the function's last statement does not list its results."""
    if return_type == "void":
        return 0
    if not return_type.startswith(("std::vector<paddle::Tensor", "std::tuple")):
        return 1
    body = re.search(rf"{function}(?<=\s{function})\([^;{{]*\)\s*\{{(.*?)^\}}", text, re.S | re.M)
    returned = re.search(r"return\s*\{([^;]*)\};\s*$", body[1]) if body else None
    return len(_split_list(returned[1])) if returned else None


def _bindings(binding: str, text: str) -> dict[str, Entry]:
    """An eager call of a bound op goes to its C++ function, whose order can be another."""
    found = {}
    for op, function, options in re.findall(r'm\.def\(\s*"(\w+)",\s*&?(\w+)(.*?)\);', binding, re.S):
        declared = re.search(rf"^([\w:<>, *&]+?)\s+{function}\(([^;{{]*)\)\s*[;{{]", binding, re.M)
        if not declared:
            continue
        parameters = [re.findall(r"\w+", item.partition("=")[0])[-1] for item in _split_list(declared[2])]
        keywords = re.findall(r'py::arg\("(\w+)"\)', options)
        found[op] = {
            "parameters": keywords or parameters,
            "results": _result_count(declared[1].strip(), function, text),
            "bound": "by name" if keywords else "by position",
        }
        if defaults := re.findall(r'py::arg\("\w+"\)\s*=', options):
            found[op]["defaults"] = len(defaults)
    return found


def extract_manifest(checkout: Path) -> dict[str, Entry]:
    """Return the fields of each op's `Signature`."""
    binding = _without_comments(checkout / "custom_ops/gpu_ops/cpp_extensions.cc")
    text = "\n".join(map(_without_comments, _cuda_sources(checkout / "custom_ops")))
    ops = _registrations(text)
    for op, bound in _bindings(binding, text).items():
        registered = ops.get(op, {})
        if bound["results"] is None:
            bound["results"] = registered.get("results")
        ops[op] = registered | bound
    return dict(sorted(ops.items()))
