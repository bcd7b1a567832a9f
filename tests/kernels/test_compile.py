import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shared_kib", "dtype"),
    [(80, 163, "bfloat16"), (89, 99, "float16"), (90, 227, "bfloat16"), (100, 227, "bfloat16")],
)
def test_the_engine_launches_every_kernel_and_each_compiles_within_the_chips_limits(capability, shared_kib, dtype):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_for", str(capability), str(shared_kib * 1024), dtype]
    output = subprocess.check_output(
        command, cwd=ROOT, env=environment | {"PYTHONPATH": str(ROOT / "tests")}, text=True
    )
    variants = [json.loads(line) for line in output.splitlines()]

    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    written = set(re.findall(r'def (\w+)\([^"]*?"""One program', sources))
    assert {variant["name"] for variant in variants} == written
    for variant in variants:
        assert variant["shared"] <= shared_kib * 1024, variant
        assert variant["waits"] == (capability >= 90 and variant["name"] != "_embed"), variant
