import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOPPER_ONLY = {"streamed_product", "_copied_matmul"}
ORDINARY_LAUNCHES = {"_embed", "_copy", "_commit_states", "_place_tokens", "_write_masks", "_ngram_lookup"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shared_kib", "dtype"),
    [(80, 163, "bfloat16"), (89, 99, "float16"), (90, 227, "bfloat16"), (100, 227, "bfloat16")],
)
def test_every_kernel_is_launched_and_compiles_within_the_chips_limits(capability, shared_kib, dtype):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_for", str(capability), str(shared_kib * 1024), dtype]
    output = subprocess.check_output(
        command, cwd=ROOT, env=environment | {"PYTHONPATH": str(ROOT / "tests")}, text=True
    )
    variants = [json.loads(line) for line in output.splitlines()]

    nodes = [node for path in (ROOT / "kernels").rglob("*.py") for node in ast.parse(path.read_text()).body]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    written = {node.name for node in functions if (ast.get_docstring(node) or "").startswith("One program")}
    expected = written if capability == 90 else written - HOPPER_ONLY
    assert {variant["name"] for variant in variants if variant["assembled"]} == expected
    for variant in variants:
        assert variant["assembled"] or capability != 90, variant
        assert variant["shared"] <= shared_kib * 1024, variant
        dependent = not variant["operator"] and variant["name"] not in ORDINARY_LAUNCHES
        assert variant["waits"] == (capability >= 90 and dependent), variant
