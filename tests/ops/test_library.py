"""What holds for the library as a whole."""

import re
import subprocess
import sys

import pytest
import torch

from hocket import ops
from hocket.kernels.device.info import DeviceInfo
from hocket.launch.bench.kernels.operators.case import Inputs
from hocket.launch.bench.kernels.operators.table import FAMILIES
from support.processes import ROOT

REFERENCE = (ROOT / "docs/kernels.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", REFERENCE, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_references_examples_hold(example):
    assert "assert" in example
    exec(example, {})


@pytest.mark.slow
def test_every_operator_is_in_the_reference_and_in_the_benchmark(monkeypatch):
    for family in "quantized", "attention":
        monkeypatch.setattr(
            f"hocket.launch.bench.kernels.operators.{family}.device_info", lambda _: DeviceInfo(90, 132, 227 * 1024)
        )
    timed = {case.operator for family in FAMILIES for case in family.cases(Inputs(torch.device("meta")))}
    assert timed == set(ops.__all__) - {"QuantizedWeight", "register_with_transformers"}
    assert not [name for name in ops.__all__ if not re.search(rf"`{name}[(.]", REFERENCE)]


def test_it_imports_nothing_of_the_server():
    program = "import sys, hocket.ops; print(*{'ray', 'grpc', 'starlette', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == ""


def test_a_backward_pass_is_refused_but_for_a_copy_on_the_cpu():
    x = torch.randn(2, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        ops.rms_norm(x).sum().backward()
    ops.copy(torch.empty(3, 2, 8), x).sum().backward()
    assert torch.equal(x.grad, torch.full((2, 8), 3.0))
