"""python compile_for.py CAPABILITY SHARED_BYTES DTYPE: compiles what the engine and the operators launch there.

Prints a line of JSON for each variant. It is a program of its own because the tests' process interprets Triton.
"""

import gc
import itertools
import json
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hocket.comm.groups import Groups
from hocket.comm.process_group import Group
from hocket.kernels.all_reduce import open_symmetric_buffer, symmetric_buffer_bytes
from hocket.kernels.copying import copy_pages
from hocket.kernels.cross_entropy import Logits, cross_entropy
from hocket.kernels.device.precompile import missing_variants
from hocket.launch.bench.kernels.operators import table
from hocket.launch.bench.kernels.operators.case import Inputs
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.drafters.ngram import NgramSpec
from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.model.drafters.table import READERS
from hocket.runtime.model.families.table import read_shape
from hocket.runtime.model.quantization.at_load import quantize_at_load
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import Hardware, eight_bit_codes
from hocket.runtime.planning.planner import make_plan
from hocket.runtime.protocol.worker_messages import NewSlot, Sampling, StepPlan
from hocket.workers.drafters.loading import open_drafter
from hocket.workers.loading.weights import RandomSource, Weights
from hocket.workers.runners import results
from hocket.workers.runners.table import model_class_for, runner_for
from support.configs import (
    BERT_BASE,
    DEEPSEEK_V2_LITE,
    GPT_OSS_20B,
    QWEN3_8B,
    QWEN3_30B,
    QWEN35_35B,
    T5_BASE,
    two_layers,
)
from support.layouts import layout
from support.lowering import Compiler

# One layer of each kind.
CONFIG = QWEN3_30B | dict(
    num_hidden_layers=2,
    mlp_only_layers=[0],
    use_sliding_window=True,
    layer_types=["full_attention", "sliding_attention"],
)
QUANTIZED = [
    dict(stored=dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])),
    dict(stored=dict(quant_method="gptq", bits=4, group_size=128, desc_act=True, sym=False)),
    dict(stored=dict(quant_method="bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4")),
    dict(quantization="int8", kv_cache_dtype="fp8"),
    dict(quantization="nvfp4", quantize_head=True, kv_cache_dtype="int4"),
    dict(quantization="fp8-residual"),
]
FAMILIES = [
    dict(config=two_layers(DEEPSEEK_V2_LITE)),
    dict(config=two_layers(DEEPSEEK_V2_LITE) | dict(num_attention_heads=128), kv_cache_dtype="int8"),
    dict(config=two_layers(GPT_OSS_20B) | dict(num_local_experts=8)),
    dict(config=two_layers(QWEN35_35B)),
    dict(config=BERT_BASE | dict(num_hidden_layers=1)),
    dict(config=T5_BASE | dict(num_layers=1)),
]

QWEN3_LAYER = QWEN3_8B | dict(model_type="qwen3", hidden_size=2048, num_hidden_layers=1)
DSPARK = dict(
    speculators_model_type="dspark", transformer_layer_config=QWEN3_LAYER, block_size=8,
    aux_hidden_state_layer_ids=[0, 1], draft_vocab_size=32000, markov_rank=256, mask_token_id=151669,
)  # fmt: skip
# Each drafter is a method, its config unless it needs none of its own, and its number of drafts.
SPECULATING = [
    dict(drafter=("dspark", DSPARK, 7)),
    dict(drafter=("mtp", None, 3), config=two_layers(QWEN35_35B), kv_cache_dtype="int4"),
    dict(drafter=("ngram", None, 3), config=two_layers(DEEPSEEK_V2_LITE)),
]


class Silent(Group):
    """Its collectives move nothing."""

    def all_reduce(self, x):
        return x

    def start_all_reduce(self, *_):
        return lambda: None

    start_all_to_all = start_all_reduce

    def gather_columns(self, x):
        return x.repeat(1, self.size)


def serve(runner):
    if runner._model.shape.kind.graphs_every_step:  # It pads every step to a size that it has warmed up.
        return
    for lengths in ([1], [2, 1], [41], [7] * 16, [300, 17, 5], [7001]) if runner._model.shape.has_encoder else ():
        runner._encode(list(range(len(lengths))), lengths)
    for decodes, chunk in itertools.product((0, 1, 3, 17, 33, 100, 255), (0, 2, 41, 300, 2047, 7001)):
        if counts := [1] * decodes + [chunk] * bool(chunk):
            step = StepPlan(list(range(len(counts))), [300 * n % 30000 for n in range(len(counts))], counts, [0])
            for padded, shared in (False, 0), (True, 0), (decodes % 2, 200):
                own = [[*range(shared), *range(row * 300 + 300 + shared, row * 300 + 540)] for row in step.slots]
                step.new_slots = [NewSlot(row, [], 0, Sampling(), [pages]) for row, pages in enumerate(own)]
                runner._forward(runner._batcher.load(step, padded), always_padded=True)
            runner._sample(len(counts))


def speculate(runner):
    """Verifies and proposes drafts at every size that has a graph, which goes beyond the sizes of the warm-up."""
    num_drafts = runner._speculation.max_drafts
    for num_requests in runner._graph_sizes(num_drafts):
        runner._warm_up_drafts(num_requests, num_drafts)


def read_speculation(shape, config, method, own_config, num_drafts):
    if method == "ngram":
        spec = NgramSpec(lookup_min=2, lookup_max=5)
    else:
        spec = READERS[method](shape, ConfigFile("config", own_config or config), None)
    return Speculation(spec, max_drafts=num_drafts, adaptive=False)


def make_runner(capability, options, stored, config, drafter):
    config = config | (dict(quantization_config=stored) if stored else {})
    if stored or options.quantization:
        config["num_experts"] = 16  # which are packed one by one
    shape = quantize_at_load(read_shape(ConfigFile("config", config)), options)
    hardware, parallel, dtype = (
        Hardware("cuda", "GPU", 2**40, capability),
        options.parallel,
        getattr(torch, options.dtype),
    )
    speculation = read_speculation(shape, config, *drafter) if drafter else None
    plan = make_plan(shape, [hardware] * parallel.ranks, options, speculation=speculation)
    groups = Groups(Silent(0, parallel.tp_size), Silent(0, parallel.dp_size))
    sizes = plan.peer_tokens, shape.hidden_size, dtype
    memory = torch.empty(symmetric_buffer_bytes(parallel.tp_size, *sizes), dtype=torch.uint8, device="meta")
    groups.tp.symmetric_buffer = (
        open_symmetric_buffer(memory, [0] * parallel.tp_size, 0, *sizes, 1) if plan.peer_tokens else None
    )
    source, codes = SimpleNamespace(has_matrix=bool, fill=lambda *_: None), eight_bit_codes(hardware, "auto")
    weights = Weights(source, torch.device("meta"), dtype, eight_bit=codes)
    positions = plan.max_model_len + plan.lookahead
    model = model_class_for(shape)(weights, shape, shard_model(shape, parallel)[0], positions)
    if not speculation:
        return runner_for(model, plan, options, groups)
    with mock.patch.object(RandomSource, "fill"), open_drafter(speculation, shape) as loader:
        loaded_drafter, _ = loader.load(model, weights, parallel, 0, positions)
    return runner_for(model, plan, options, groups, speculation=speculation, drafter=loaded_drafter)


def rehearsed(capability, stored=None, config=CONFIG, drafter=None, **options):
    runner = make_runner(capability, EngineOptions("model", **options), stored, config, drafter)
    variants = missing_variants(runner.warm_up_steps)
    served = missing_variants(partial(speculate if drafter else serve, runner))
    assert set(served) <= set(variants), "a step would compile while serving"
    return variants


def run_operators(dtype):
    with mock.patch("hocket.ops._operator.runs_triton", lambda x: True):
        for family in table.FAMILIES:
            for case in family.cases(Inputs(torch.device("meta"), dtype)):
                case.ours()


def kind(variant):
    """Beyond one rank in 16 bits, one variant is compiled for each kernel, code, and least and greatest tile,
    for the widest heads, and for attention with several queries."""
    kernel, data = variant[0], json.loads(variant[1])
    constants = {
        kernel.arg_names[key[0]]: value for key, value in zip(data["constant_keys"], data["constant_vals"], strict=True)
    }
    code = constants.get("CODE") or constants.get("KEYS")
    verifies = kernel.__name__ in ("_decode", "_latent_decode") and constants["QUERIES"] > 1
    sees_block = constants.get("CAUSAL") is False
    return kernel, code, code and constants.get("BM", 0) > 32, constants.get("D") == 256, verifies, sees_block


def main(capability, shared_bytes, dtype):
    gc.freeze()  # Each full collection would walk all that was imported.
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
    results.download = lambda x: x
    alone, sharded = (rehearsed(capability, dtype=dtype, **layout(name)) for name in ("", "tp4 dp3"))
    quantized = [rehearsed(capability, dtype=dtype, **each) for each in QUANTIZED + FAMILIES + SPECULATING]
    logits = Logits(*(torch.empty(n, 2048, dtype=getattr(torch, dtype), device="meta") for n in (300, 151936)))
    targets = torch.empty(300, dtype=torch.int64, device="meta")
    scoring = missing_variants(lambda: cross_entropy(logits, logits, targets))
    cache, pages = torch.empty(9, 2, 4096, device="meta"), targets[:9]
    variants = [*alone, *scoring, *missing_variants(lambda: copy_pages(cache, cache, pages, pages))]
    operators = missing_variants(partial(run_operators, getattr(torch, dtype)))
    seen = set(map(kind, variants))
    for variant in itertools.chain(sharded, *quantized, operators):
        if kind(variant) not in seen:
            seen.add(kind(variant))
            variants.append(variant)
    compiler = Compiler(assemble_all=capability == 90)
    for variant in variants:
        print(json.dumps(compiler.describe(variant) | dict(operator=variant in operators)), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
