"""python compile_for.py CAPABILITY SHARED_BYTES DTYPE: compiles what the engine would launch on that chip.

Prints a line of JSON for each variant. It is a program of its own because the tests' process interprets Triton.
"""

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
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families import read_shape
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.planning.planner import make_plan
from hocket.workers.models.decoder import Decoder
from hocket.workers.runner import Runner
from hocket.workers.weights import Weights

CONFIG = dict(
    architectures=["Qwen3MoeForCausalLM"], vocab_size=151936, hidden_size=2048, intermediate_size=6144, head_dim=128,
    num_attention_heads=32, num_key_value_heads=4, num_hidden_layers=2, max_position_embeddings=40960, rope_theta=1e6,
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, mlp_only_layers=[0], norm_topk_prob=True,
    use_sliding_window=True, sliding_window=4096, layer_types=["full_attention", "sliding_attention"],
)  # fmt: skip


def describe(variant):
    compiled = variant[0].preload(variant[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    waits = "griddepcontrol.wait" in compiled.asm["ptx"]
    return dict(name=compiled.name, shared=compiled.metadata.shared, registers=registers, stack=stack, waits=waits)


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
    variants = missing_variants(Runner(model, plan, EngineOptions.page_size).rehearse)
    with ThreadPoolExecutor(2) as pool:
        for line in pool.map(describe, variants):
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
