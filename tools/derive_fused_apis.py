"""Finds the aclnn call behind each fused op: `python -m tools.derive_fused_apis UPSTREAM`."""

import argparse
import re
from pathlib import Path

import yaml

from tools.derive_tables import FUNCTIONS, op_of
from tools.torch_checks import KERNEL_SOURCES

TABLE = Path(__file__).parent.parent / "src/torch_npu/_ops/upstream_ops.tsv"


def plainest_api(code: str) -> str:
    """A kernel picks among variants by its arguments. The shortest name is the usual one, in its newest version."""
    apis = [
        api for api in re.findall(r"EXEC_\w+\(\s*(aclnn\w+)", code) if not re.search("GenMask|TransQuant", api)
    ] or re.findall(r"aclnnTransQuant\w+", code)
    return min(sorted(apis, reverse=True), key=lambda api: len(re.sub(r"V\d+$", "", api)), default="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", type=Path)
    upstream = parser.parse_args().upstream
    config = yaml.safe_load((upstream / FUNCTIONS).read_text(encoding="utf-8"))
    generated = {
        op_of(entry): entry["gen_opapi"]["exec"].partition(",")[0]
        for entry in config["custom"]
        if "exec" in entry.get("gen_opapi", {})
    }
    written = {}
    for path in sorted((upstream / KERNEL_SOURCES).glob("*.cpp")):
        text = path.read_text(encoding="utf-8", errors="replace")
        for name, body in re.findall(r"^\w[^(;\n]*?\b(\w+?)(?:_symint)?\([^{};]*\)\s*\{(.*?)^\}", text, re.M | re.S):
            written.setdefault(name, plainest_api(body) or plainest_api(text))
    names = [line.partition("\t")[0] for line in TABLE.read_text().splitlines()]
    apis = {name: generated.get(name) or written.get(name) or "-" for name in names}
    TABLE.write_text("".join(f"{name}\t{api}\n" for name, api in apis.items()))


if __name__ == "__main__":
    main()
