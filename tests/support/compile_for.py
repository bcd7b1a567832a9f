"""python compile_for.py CAPABILITY SHARED_BYTES DTYPE: compiles what the engine would launch on that chip.

Prints a line of JSON for each variant. It is a program of its own because the tests' process interprets Triton.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hocket.comm.group import Group
from hocket.kernels.precompile import missing_variants
from hocket.runtime.engine.worker_messages import StepPlan
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families import read_shape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.planner import make_plan
from hocket.workers.models.decoder import Decoder
from hocket.workers.runner import Runner
from hocket.workers.weights import Weights
from support.configs import QWEN3_30B

# One layer of each kind.
CONFIG = QWEN3_30B | dict(
    num_hidden_layers=2,
    mlp_only_layers=[0],
    use_sliding_window=True,
    layer_types=["full_attention", "sliding_attention"],
)


def describe(variant):
    compiled = variant[0].preload(variant[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    waits = "griddepcontrol.wait" in compiled.asm["ptx"]
    return dict(name=compiled.name, shared=compiled.metadata.shared, registers=registers, stack=stack, waits=waits)


def serve(runner):
    for decodes, chunk in itertools.product((0, 1, 3, 17, 33, 100, 255), (0, 2, 41, 300, 2047, 7001)):
        if counts := [1] * decodes + [chunk] * bool(chunk):
            step = StepPlan(list(range(len(counts))), [30 * n for n in range(len(counts))], counts, [0])
            for padded in (False, True):
                runner._forward(runner._batcher.load(step, padded))
            runner._sample(len(counts))


def main(capability, shared_bytes, dtype):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=132,
        shared_memory_per_block_optin=shared_bytes,
    )
    shape = read_shape(ConfigFile("config", CONFIG))
    plan = make_plan(shape, [Hardware("cuda", "GPU", 2**40, capability)], EngineOptions("model", dtype=dtype))
    weights = Weights(SimpleNamespace(has=bool, fill=lambda *_: None), torch.device("meta"), getattr(torch, dtype))
    model = Decoder(weights, shape, shard_model(shape, 1, False)[0], Group(), plan.max_model_len)
    runner = Runner(model, plan, EngineOptions.page_size)
    variants = missing_variants(runner.rehearse)
    assert set(missing_variants(lambda: serve(runner))) <= set(variants), "a step would compile while serving"
    with ThreadPoolExecutor(2) as pool:
        for line in pool.map(describe, variants):
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
