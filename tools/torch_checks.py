"""Finds the `TORCH_CHECK`s in op-plugin's C++, and the kernels that reach each."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

VERSION = (2, 13)
KERNEL_SOURCES = "op-plugin/op_plugin/ops/opapi"
HELPERS = ("op-plugin/op_plugin/utils/KernelNpuOutputSize.cpp", "op-plugin/op_plugin/utils/AdvancedIndex.cpp")
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_FUNCTION = re.compile(r"\b(\w+)\((?:[^(){};]|\([^(){};]*\))*\)\s*\{")
_CHECK = re.compile(r"\bTORCH_CHECK(?:_(INDEX|VALUE|TYPE))?\(")
_CODE = re.compile(r"(OPS|PTA)_ERROR\(\s*ErrCode::(\w+)\s*\)")


class Check(NamedTuple):
    file: str
    error: str  # Python's name for its type
    code: str  # such as `OPS.PARAM`, or empty
    text: str  # with {} for each value that it prints


def checks_by_kernel(
    upstream: Path, kernels: Collection[str], generated: Mapping[str, str] | None = None
) -> dict[Check, set[str]]:
    """`kernels` are C++ names. `generated` has the code that the YAML gives for those that have no file."""
    helpers: dict[str, list[tuple[str, str]]] = {}
    for path in HELPERS:
        helpers |= _functions(upstream / path)
    files = [_functions(path) for path in sorted((upstream / KERNEL_SOURCES).glob("*.cpp"))]
    files.append({name: [("", code)] for name, code in (generated or {}).items()})
    found = defaultdict(set)
    for functions in files:
        for kernel in functions.keys() & kernels:
            for file, body in _reached(kernel, helpers | functions):
                for check in checks_in(file, body):
                    found[check].add(kernel)
    return dict(found)


def checks_in(file: str, code: str) -> Iterator[Check]:
    for start in _CHECK.finditer(code):
        _, *message = _split(_enclosed(code, start.end()), ",")
        # A plus joins texts, unless it adds numbers.
        joined = [_split(argument, "+") if '"' in argument else [argument] for argument in message]
        parts = [part.strip() for pieces in joined for part in pieces]
        codes = [".".join(match.groups()) for part in parts if (match := _CODE.fullmatch(part))]
        text = "".join(_printed(part) for part in parts if not _CODE.fullmatch(part))
        yield Check(file, f"{(start[1] or 'runtime').capitalize()}Error", "".join(codes), text)


def for_our_version(code: str) -> str:
    """Without comments, and without the branches for other versions of torch."""
    code = re.sub(rf"({_STRING})|//[^\n]*|/\*.*?\*/", lambda match: match[1] or "", code, flags=re.S)
    kept: list[str] = []
    branches: list[bool] = []
    for line in code.splitlines():
        directive = line.strip().replace(" ", "")
        if directive.startswith("#if"):
            span = re.match(r"#if(!?)VERSION_BETWEEN\((\w+),(\w+)\)", directive)
            branches.append(not span or (_number(span[2]) <= VERSION <= _number(span[3])) != bool(span[1]))
        elif directive.startswith(("#else", "#elif")):
            branches[-1] = not branches[-1]
        elif directive.startswith("#endif"):
            branches.pop()
        elif all(branches):
            kept.append(line.removesuffix("\\"))
    return "\n".join(kept)


def _number(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version))) or (99,)


def _functions(path: Path) -> dict[str, list[tuple[str, str]]]:
    code = for_our_version(path.read_text(encoding="utf-8", errors="replace"))
    found = defaultdict(list)
    position = 0
    while match := _FUNCTION.search(code, position):
        body = _enclosed(code, match.end())
        position = match.end() + len(body)
        # What DO_COMPATIBILITY names serves only a CANN that lacks the kernel.
        body = re.sub(r"DO_COMPATIBILITY\w*\([^;]*;", "", body)
        found[match[1].removesuffix("_symint")].append((path.name, body))
    return found


def _reached(kernel: str, functions: Mapping[str, list[tuple[str, str]]]) -> Iterator[tuple[str, str]]:
    names = [kernel]
    for name in names:
        for file, body in functions[name]:
            yield file, body
            names += sorted(set(re.findall(r"(?<!acl_op::)\b\w+(?=\()", body)) & functions.keys() - set(names))


def _depths(code: str, start: int = 0) -> Iterator[tuple[re.Match[str], int]]:
    depth = 0
    for token in re.compile(rf"{_STRING}|'.'|[][(){{}},+]").finditer(code, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        yield token, depth


def _enclosed(code: str, start: int) -> str:
    return code[start : next((token.start() for token, depth in _depths(code, start) if depth < 0), len(code))]


def _split(code: str, separator: str) -> list[str]:
    cuts = [token.start() for token, depth in _depths(code) if token[0] == separator and not depth]
    return [code[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, len(code)], strict=True)]


def _printed(part: str) -> str:
    if not re.fullmatch(rf"(?:{_STRING}\s*)+", part):
        return "{}"
    return "".join(map(ast.literal_eval, re.findall(_STRING, part))).replace("\n", " ").replace("\t", " ")
