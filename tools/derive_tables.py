"""Derives the rule tables from upstream's sources: `python -m tools.derive_tables UPSTREAM`.

UPSTREAM holds checkouts of Ascend/pytorch and Ascend/op-plugin, as `pytorch/` and `op-plugin/`.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path

import torchgen
import yaml
from torchgen.api import cpp
from torchgen.gen import parse_native_yaml
from torchgen.model import DeviceCheckType, DispatchKey, NativeFunction

from tools import torch_checks
from tools.torch_checks import KERNEL_SOURCES, VERSION

TABLES = Path(__file__).parent.parent / "src/torch_npu/_card/rules"
SUITE = Path(__file__).parent.parent / "conformance/suites/aten.txt"
FUNCTIONS = "op-plugin/op_plugin/config/op_plugin_functions.yaml"
NATIVE_FUNCTIONS = "pytorch/torch_npu/csrc/aten/npu_native_functions.yaml"
NATIVE_DOCS = "pytorch/docs/zh/api/native_api/pytorch_2-13-0"

KERNELS_HEADER = f"""\
# Written by tools/derive_tables.py from {FUNCTIONS},
# {KERNEL_SOURCES}/ and {NATIVE_FUNCTIONS}.
# Those are copyright Huawei Technologies Co., Ltd, under the BSD 3-Clause licence.
# op\troute\tfunction\tapi\tformats\tdevices
"""
BASE_FORMATS_HEADER = f"""\
# Written by tools/derive_tables.py from {FUNCTIONS}, under the BSD 3-Clause licence.
# The fused ops that have only an aclnn kernel, and whose wrappers refuse internal formats.
"""
OLDER_OPS_HEADER = f"""\
# Written by tools/derive_tables.py from {FUNCTIONS}, under the BSD 3-Clause licence.
# The fused ops that have only an aclop kernel, which the 950 lacks, and how its error names each.
"""
CHECKS_HEADER = f"""\
# Written by tools/derive_tables.py from the TORCH_CHECKs in {KERNEL_SOURCES}/ and its helpers.
# Those are copyright Huawei Technologies Co., Ltd, under the BSD 3-Clause licence.
# text\terror\tcode\tfunctions
"""
DTYPES_HEADER = f"""\
# Written by tools/derive_tables.py from {NATIVE_DOCS}/, of which it keeps the dtype lists.
# Those pages are copyright Huawei Technologies Co., Ltd, under CC BY 4.0.
# op\tdtypes\tpage
"""

TESTED_HEADER = """\
# Written by tools/derive_tables.py from the inputs of upstream's tests in conformance/suites/aten.txt.
# op\tdtypes\tsource
"""

# Each page's Python prefix, and what it becomes in an op's name.
PAGES = {
    "torch.md": ("torch.", ""),
    "torch-Tensor.md": ("Tensor.", ""),
    "torch-nn-functional.md": ("nn.functional.", ""),
    "torch-nn.md": ("nn.", ""),
    "torch-linalg.md": ("linalg.", "linalg_"),
    "torch-special.md": ("special.", "special_"),
    "torch-fft.md": ("fft.", "fft_"),
}
# Python names whose work is done by a kernel of another name.
KERNEL_OF = {
    "softmax": "_softmax",
    "log_softmax": "_log_softmax",
    "layer_norm": "native_layer_norm",
    "batch_norm": "native_batch_norm",
    "group_norm": "native_group_norm",
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "convolution"),
}
DTYPE_SPELLING = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
DTYPE_WORD = r"(?:fp|bf|u?int|complex)\d+|bool"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", type=Path)
    upstream = parser.parse_args().upstream
    if missing := [path for path in (FUNCTIONS, NATIVE_FUNCTIONS, NATIVE_DOCS) if not (upstream / path).exists()]:
        parser.error(f"{upstream} has no {missing[0]}")
    config = yaml.safe_load((upstream / FUNCTIONS).read_text(encoding="utf-8"))
    kernels = kernel_rows(upstream, config)
    on_card = {family(row[0]) for row in kernels if row[1] != "cpu"}
    write("kernels.tsv", KERNELS_HEADER, kernels)
    write("base_formats.tsv", BASE_FORMATS_HEADER, base_format_rows(config))
    write("older_ops.tsv", OLDER_OPS_HEADER, older_op_rows(config))
    write("checks.tsv", CHECKS_HEADER, check_rows(upstream, config, {row[2] for row in kernels if row[1] != "cpu"}))
    write("documented.tsv", DTYPES_HEADER, dtype_rows(upstream / NATIVE_DOCS, on_card))
    write("tested.tsv", TESTED_HEADER, tested_rows(upstream, SUITE.read_text(encoding="utf-8").splitlines(), on_card))


def write(name: str, header: str, rows: list[tuple[str, ...]]) -> None:
    (TABLES / name).write_text(header + "".join("\t".join(row) + "\n" for row in sorted(rows)), encoding="utf-8")


def op_of(entry: dict) -> str:
    return entry["func"].partition("(")[0]


def family(op: str) -> str:
    return op.partition(".")[0].removesuffix("_")


def kernel_rows(upstream: Path, config: dict) -> list[tuple[str, ...]]:
    """One row for each ATen op that op-plugin implements, and one for each that reaches the CPU fallback."""
    entries = {
        op_of(entry): entry
        for entry in config["official"] + config["autograd"]
        if covers(entry.get("op_api")) or covers(entry.get("acl_op"))
    }
    built_in = {
        entry["func"] if isinstance(entry, dict) else entry
        for entry in yaml.safe_load((upstream / NATIVE_FUNCTIONS).read_text(encoding="utf-8"))["supported"]
    }
    definitions = kernel_definitions(upstream / KERNEL_SOURCES)
    packaged = Path(torchgen.__file__).parent / "packaged/ATen/native"
    parsed = parse_native_yaml(str(packaged / "native_functions.yaml"), str(packaged / "tags.yaml"))
    functions = {str(function.func.name): function for function in parsed.native_functions}

    rows: list[tuple[str, ...]] = []
    for op, function in functions.items():
        # A structured op that has no kernel of its own calls its `out=` form.
        target = op if op in entries or not function.structured_delegate else str(function.structured_delegate)
        if op in built_in or target in built_in:
            continue
        if entry := entries.get(target):
            has_aclnn, has_aclop = covers(entry.get("op_api")), covers(entry.get("acl_op"))
            route = "both" if has_aclnn and has_aclop else "aclnn" if has_aclnn else "aclop"
            api = api_of(functions[target], entry, entries, definitions) if has_aclnn else "-"
            formats = "any" if covers(entry.get("internal_format_opapi")) else "base"
            unchecked = function.device_check is DeviceCheckType.NoCheck or entry.get("device_check") == "NoCheck"
            rows.append((op, route, cpp.name(functions[target].func), api, formats, "-" if unchecked else "checked"))
        elif not functions[target].has_composite_kernel and parsed.backend_indices[DispatchKey.CPU].has_kernel(
            functions[target]
        ):
            rows.append((op, "cpu", target, "-", "any", "-"))
    return rows


def fused_ops_with(field: str, config: dict) -> set[str]:
    return {op_of(entry) for entry in config["custom"] if covers(entry.get(field))}


def base_format_rows(config: dict) -> list[tuple[str, ...]]:
    any_format = fused_ops_with("acl_op", config) | fused_ops_with("internal_format_opapi", config)
    return [(op,) for op in fused_ops_with("op_api", config) - any_format]


def older_op_rows(config: dict) -> list[tuple[str, ...]]:
    symbolic = {op_of(entry) for entry in config["symint"]}
    return [
        (op, op.partition(".")[0] + "_out" * op.endswith(".out") + "_symint" * (op in symbolic))
        for op in fused_ops_with("acl_op", config) - fused_ops_with("op_api", config)
    ]


def check_rows(upstream: Path, config: dict, functions: set[str]) -> list[tuple[str, ...]]:
    """Only a check with words of its own can be recognised in the CPU's error."""
    generated: dict[str, str] = defaultdict(str)
    for entry in config["official"]:
        for suffix in ("", "_", "_out"):
            generated[family(op_of(entry)) + suffix] += str(entry.get("gen_opapi", ""))
    rows = defaultdict(set)
    for check, reached_by in torch_checks.checks_by_kernel(upstream, functions, generated).items():
        if len(check.text.replace("{}", "").split()) > 2 and not check.file.startswith("Scaled"):
            rows[check.text, check.error, check.code or "-"] |= reached_by
    return [(*row, " ".join(sorted(names))) for row, names in rows.items()]


def covers(versions: str | list[str] | None) -> bool:
    """Whether a field such as `all_version`, `[v2.1, newest]` or `v2.1, v2.2` includes the version that we model."""

    def number(text: str) -> tuple[int, ...]:
        return (99,) if text == "newest" else tuple(map(int, text.strip(" v").split(".")))

    if isinstance(versions, list):
        return number(versions[0]) <= VERSION <= number(versions[-1])
    return versions is not None and (versions == "all_version" or VERSION in map(number, versions.split(",")))


def kernel_definitions(folder: Path) -> dict[str, list[tuple[list[str], str]]]:
    """For each C++ function's name: each overload's kinds of parameter, and the first aclnn API that it names."""
    found = defaultdict(list)
    for path in sorted(folder.glob("*.cpp")):
        text = path.read_text(encoding="utf-8", errors="replace")
        in_file = first_api(" ".join(re.findall(r"EXEC_NPU_CMD\w*\(\s*\w+", text)))
        for name, parameters, body in re.findall(r"^\w[^(;\n]*?\b(\w+)\(([^{};]*)\)\s*\{(.*?)^\}", text, re.M | re.S):
            found[name.removesuffix("_symint")].append((kinds(parameters), first_api(body) or in_file))
    return found


def first_api(code: str) -> str:
    return next((api for api in re.findall(r"\baclnn[A-Z]\w+", code) if not api.endswith("WeightNz")), "")


def kinds(parameters: str) -> list[str]:
    return sorted(re.findall(r"Tensor|Scalar\b", parameters))


def api_of(function: NativeFunction, entry: dict, entries: dict, definitions: dict) -> str:
    generated = entry.get("gen_opapi") or {}
    if parent := generated.get("structured_inherit"):
        generated = entries.get(parent, {}).get("gen_opapi") or {}
    if "exec" in generated:
        return generated["exec"].partition(",")[0].strip()
    wanted = kinds(" ".join(str(argument.type) for argument in function.func.arguments.flat_all))
    overloads = sorted(definitions.get(cpp.name(function.func), []), key=lambda overload: overload[0] != wanted)
    return (overloads[0][1] if overloads else "") or "-"


def dtype_rows(docs: Path, on_card: set[str]) -> list[tuple[str, ...]]:
    """An op has the dtypes of all its Python spellings together, since each list understates."""
    dtypes: dict[str, set[str]] = defaultdict(set)
    pages: dict[str, str] = {}
    for page, (prefix, stem) in PAGES.items():
        for section in re.split(r"^#{2,4} ", (docs / page).read_text(encoding="utf-8"), flags=re.M):
            title = re.search(rf"\b{re.escape(prefix)}(\w+)\W*$", section.partition("\n")[0].replace("\\", ""))
            lists = re.findall(rf"`(?:self|input|dtype)`仅支持((?:{DTYPE_WORD}|[\uff0c、, ])+)", section)
            if not title or not lists:
                continue
            name = family(stem + title[1].lower())
            if (name := KERNEL_OF.get(name, name)) in on_card:
                dtypes[name].update(DTYPE_SPELLING.get(word, word) for word in re.findall(DTYPE_WORD, " ".join(lists)))
                pages.setdefault(name, page)
    return [(name, " ".join(sorted(listed)), pages[name]) for name, listed in dtypes.items() if listed]


def tested_rows(upstream: Path, files: list[str], on_card: set[str]) -> list[tuple[str, ...]]:
    """A file is named after its op, and gives each input as `[dtype, format, shape]`, the op's own input first."""
    rows: list[tuple[str, ...]] = []
    for file in files:
        name = family(Path(file).stem.removeprefix("test_").lower())
        if (name := KERNEL_OF.get(name, name)) not in on_card:
            continue
        tests = re.split(r"\n\s*\n(?=    [@d])", (upstream / file).read_text(encoding="utf-8"))
        code = "".join(
            test for test in tests if not re.search(r"@.*(skip|SupportedDevices..'Ascend950)|assertRaises", test)
        )
        firsts = re.findall(r"(?:^|\[)\s*\[np\.(\w+), *[-\w]+, *[\[(\w]", code, re.M)
        if dtypes := {word.rstrip("_") for word in firsts if re.fullmatch(r"[a-z]+\d+|bool_?", word)}:
            rows.append((name, " ".join(sorted(dtypes)), "Ascend/" + file.replace("/", ", ", 1)))
    return rows


if __name__ == "__main__":
    main()
