#!/usr/bin/env python3
"""Compares our headers with UCX's: every constant, layout, type, prototype and macro, in both directions.

usage: compare.py UCX_PREFIX

Each tree of headers is read for the names that it declares. A C++ program, generated from those names,
prints a fact about each, and the two trees' facts must be the same.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
INCLUDES = "#include <ucp/api/ucp.h>\n#include <ucp/api/device/ucp_host.h>\n"
COMPILER = os.environ.get("CXX", "c++")

# Headers that mostly serve libucs, which we do not replace. What we have of them must match, but we may have less.
PARTIAL = ("ucs/sys/compiler_def.h", "ucs/config/types.h")
# The same for a few names elsewhere: tables that live in libucs, and what only UCX's own code uses.
OPTIONAL = re.compile(r"_names$|_descs$|ucs_mem_flags|UCS_MEM_FLAG_|ucs_memory_type_for_each")
# We implement 1.23, which declares the same as the 1.22 that can be installed.
VERSION = {"UCP_API_MINOR", "UCP_API_VERSION"}

PRELUDE = """
#include <cstddef>
#include <iostream>
#include <string>
#include <typeinfo>
template <class T> std::string type() { return typeid(T *).name(); }
template <class T> std::string layout() {
    return type<T>() + " size " + std::to_string(sizeof(T)) + " align " + std::to_string(alignof(T));
}
template <class T> std::string value(T v) { return layout<T>() + " = " + std::to_string((long)v); }
"""


def run(*command: str | Path, source: str = "") -> str:
    return subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout


def preprocess(tree: Path) -> dict[str, str]:
    """The text of each header in the tree, with its macros' definitions and without its comments."""
    texts: dict[str, str] = {}
    file = ""
    for line in run(COMPILER, "-E", "-dD", "-xc", f"-I{tree}", "-", source=INCLUDES).splitlines():
        if marker := re.match(r'# \d+ "(.*)"', line):
            file = marker[1]
        elif file.startswith(str(tree)):
            texts[file] = texts.get(file, "") + line + "\n"
    return texts


def statements(text: str) -> Iterator[str]:
    """Splits C at the semicolons outside braces, and after the bodies of functions."""
    depth, start = 0, 0
    for at, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        statement = text[start:at].strip() if depth == 0 and character in ";}" else ""
        if statement and (character == ";" or statement.startswith("static")):
            yield " ".join(statement.split())
            start = at + 1


def declared_name(declaration: str) -> str:
    """The name that a field, a typedef or a function declares."""
    declaration = re.sub(r"^static(.*?)\{.*|\{.*\}|\[.*\]", r"\1", declaration)
    name = re.search(r"\(\*(\w+)\)|(\w+) ?\((?!\*)|(\w+) ?$", declaration)
    assert name, declaration
    return name[1] or name[2] or name[3]


def field_paths(body: str) -> Iterator[str]:
    for field in statements(body):
        name = declared_name(field)
        yield name
        if inner := re.search(r"\{(.*)\}", field):
            yield from (f"{name}.{path}" for path in field_paths(inner[1]))


def declaration_probes(statement: str) -> Iterator[tuple[str, str]]:
    """A label and a C++ expression for each fact about one declaration."""
    definition = re.fullmatch(r"(?:typedef )?(enum|struct) ?(\w*) ?\{(.*)\} ?(\w*)", statement)
    if not definition:
        name = declared_name(statement)
        yield name, f"type<{name}>()" if statement.startswith("typedef") else f"type<decltype({name})>()"
        return
    kind, tag, body, alias = definition.groups()
    if tag:
        yield f"{kind} {tag}", f"layout<{kind} {tag}>()"
    if alias:
        yield alias, f"type<{alias}>()" if tag else f"layout<{alias}>()"
    if kind == "enum":
        for name in re.findall(r"(?:^|,) ?(\w+)", body):
            yield name, f"value({name})" if tag or alias else f"value((long){name})"
        return
    owner = tag or alias
    for path in field_paths(body):
        field = f"decltype((({owner} *)0)->{path})"
        yield f"{owner}.{path}", f'offsetof({owner}, {path}) << " " << layout<{field}>()'


def probes(text: str) -> Iterator[tuple[str, str]]:
    for name, parameters, body in re.findall(r"^#define (\w+)(\(.*?\))? ?(.*)", text, re.MULTILINE):
        if name.lower().startswith(("ucp_", "ucs_")) and body:
            is_value = not parameters and not re.match(r"UCS_[FSV]_|UCS_STATIC|UCS_EMPTY", name)
            yield name, f"value({name})" if is_value else str(parameters.count(",") + bool(parameters[1:-1]))
    code = re.sub(r"^#.*|__attribute__ ?\(\(\w+\)\)", "", text, flags=re.MULTILINE)
    for statement in statements(code):
        yield from declaration_probes(statement)


def facts(tree: Path) -> tuple[dict[str, str], set[str]]:
    """The facts about a tree of headers by label, and the labels that the other tree need not have."""
    found: list[tuple[str, str]] = []
    optional: set[str] = set()
    for file, text in preprocess(tree).items():
        here = [probe for probe in probes(text) if not probe[0].startswith("rucx_")]
        found += here
        optional |= {label for label, _ in here if file.endswith(PARTIAL) or OPTIONAL.search(label)}
    body = "".join(f'std::cout << "{label}\\t" << {probe} << "\\n";\n' for label, probe in found)
    source = f'{INCLUDES}{PRELUDE}#include "{HERE}/macros.h"\nint main() {{\n{body}apply_macros();\n}}\n'
    with tempfile.TemporaryDirectory() as folder:
        run(COMPILER, "-xc++", f"-I{tree}", "-", "-o", f"{folder}/probe", source=source)
        lines = run(f"{folder}/probe").splitlines()
    return {label: fact for label, _, fact in (line.partition("\t") for line in lines)}, optional


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    ours, _ = facts(HERE.parents[2] / "include")
    theirs, optional = facts(Path(sys.argv[1]).resolve() / "include")
    labels = sorted((ours.keys() | (theirs.keys() - optional)) - VERSION)
    different = [label for label in labels if ours.get(label) != theirs.get(label)]
    for label in different:
        print(f"FAIL {label}: ours is {ours.get(label, 'missing')}, UCX's is {theirs.get(label, 'missing')}")
    print(f"{len(labels) - len(different)} passed, {len(different)} failed")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
