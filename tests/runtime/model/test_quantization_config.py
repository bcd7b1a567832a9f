import json

import msgspec
import pytest

from hocket import ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.decoding import decode_kind
from hocket.runtime.model.families.table import read_shape
from hocket.runtime.model.quantization import rules as quantization_rules
from hocket.runtime.model.quantization.schemes import AT_LOAD, Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import parse_options
from support.checkpoints import edited
from support.quantized import FIXTURES

MODEL = dict(
    architectures=["Qwen3MoeForCausalLM"],
    vocab_size=64,
    hidden_size=128,
    intermediate_size=256,
    moe_intermediate_size=128,
    num_hidden_layers=12,
    num_attention_heads=4,
    max_position_embeddings=64,
    num_experts=12,
    num_experts_per_tok=2,
    mlp_only_layers=[0],
)
Q, K, V, OUT = (f"self_attn.{name}_proj" for name in "qkvo")
GATE, UP, DOWN = MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
EXPERTS = [name.replace("mlp.", f"mlp.experts.{expert}.") for expert in range(12) for name in MLP]
FP8, GPTQ = dict(quant_method="fp8"), dict(quant_method="gptq", bits=4, group_size=128)
AWQ, MODELOPT = GPTQ | dict(quant_method="awq"), dict(quant_method="modelopt", quant_algo="NVFP4")
AUTO_ROUND = GPTQ | dict(quant_method="auto-round", packing_format="auto_round:auto_gptq")
BNB, MLX = dict(quant_method="bitsandbytes", load_in_4bit=True), dict(bits=4, group_size=64)


def compressed(inputs=None, **changes):
    weights = dict(type="int", num_bits=4, strategy="group", group_size=128) | changes
    group = dict(targets=["Linear"], weights=weights, input_activations=inputs)
    return dict(quant_method="compressed-tensors", format="pack-quantized", config_groups=dict(group_0=group))


def said(config, **changes):
    key = "quantization_config" if "quant_method" in config else "quantization"
    return read_shape(ConfigFile("config.json", MODEL | changes | {key: config})).quantization


def at(layers, *names):
    """Those of the names that the layers have."""
    held = {layer: {Q, K, V, OUT, *(EXPERTS if layer else MLP)} for layer in layers}
    return {f"model.layers.{i}.{name}" for i in layers for name in names or held[i] if name in held[i]}


ALL = range(12)


@pytest.mark.parametrize(
    ("config", "plain"),
    [
        (FP8 | dict(ignored_layers=["model.layers.1.self_attn.o_proj"]), at([1], OUT)),
        (FP8 | dict(modules_to_not_convert=["o_proj"]), at(ALL, OUT)),
        (FP8 | dict(ignored_layers=["model.layers.2.self_attn.qkv_proj"]), at([2], Q, K, V)),
        (FP8 | dict(ignored_layers=["mlp.gate_up_proj"]), at([0], GATE, UP)),
        (FP8 | dict(modules_to_not_convert=["model.layers.1"]), at([1])),
        (AWQ | dict(modules_to_not_convert=["model.layers.1.", "gate"]), at([1])),
        (AWQ | dict(modules_to_not_convert=["layers.3.mlp.experts.1"]), at([3], *EXPERTS[3:6])),
        (BNB | dict(llm_int8_skip_modules=["self_attn"]), at(ALL, Q, K, V, OUT)),
        (MODELOPT | dict(exclude_modules=["model.layers.1?.self_attn*"]), at([10, 11], Q, K, V, OUT)),
        (compressed() | dict(ignore=["re:.*v_proj", "re:.*mlp.gate$"]), at(ALL, V)),
        (compressed() | dict(ignore=[r"re:.*mlp\.up_proj", "re:self_attn"]), at([0], UP)),
        (GPTQ | dict(dynamic={r"-:model\.layers\.[45]\.": {}}), at([4, 5])),
        (GPTQ | dict(modules_in_block_to_quantize=[[Q, K, V], MLP, EXPERTS]), at(ALL, OUT)),
        (AUTO_ROUND | dict(extra_config={r".*layers\.7\..*": dict(bits=16, data_type="float")}), at([7])),
        (MLX | {"model.layers.0.mlp.up_proj": False, "lm_head": True}, at([0], UP)),
        (MLX | {"model.layers.1.mlp.switch_mlp.down_proj": False}, at([1], *EXPERTS[2::3])),
    ],
    ids=lambda value: str(list(value.items())[-1]) if isinstance(value, dict) else "",
)
def test_a_skip_list_covers_what_it_names_and_no_more(config, plain):
    quantization = said(config)
    assert {name for name in at(ALL) if not quantization.scheme(name)} == plain
    assert all(map(quantization.stored_scheme, at(ALL)))


@pytest.mark.parametrize(
    ("config", "quantized"),
    [
        (FP8, []),
        (GPTQ | dict(lm_head=True), ["lm_head"]),
        (compressed(), ["lm_head"]),
        (MLX, ["lm_head", "model.embed_tokens", "model.layers.1.mlp.gate"]),
    ],
)
def test_the_head_the_embedding_and_routers_follow_each_tools_habit(config, quantized):
    assert list(filter(said(config).scheme, ["lm_head", "model.embed_tokens", "model.layers.1.mlp.gate"])) == quantized


def test_a_name_beats_a_regex_which_beats_a_class():
    sizes = {"Linear": 32, "re:.*self_attn": 64, f"model.layers.1.{Q}": 128}
    groups = {
        target: compressed(group_size=size)["config_groups"]["group_0"] | dict(targets=[target])
        for target, size in sizes.items()
    }
    quantization = said(compressed() | dict(config_groups=groups))
    assert [quantization.scheme(f"model.layers.1.{name}").group for name in (EXPERTS[0], K, Q)] == [32, 64, 128]


def test_the_first_dynamic_override_that_matches_holds():
    quantization = said(GPTQ | dict(dynamic={"+:.*q_proj": dict(bits=8), ".*self_attn": dict(group_size=-1)}))
    schemes = [quantization.scheme(f"model.layers.0.{name}") for name in (Q, K, UP)]
    assert [(scheme.code, scheme.group) for scheme in schemes] == [("int8", 128), ("int4", 0), ("int4", 128)]


@pytest.mark.parametrize(
    ("config", "activations"),
    [
        (FP8, True),
        (dict(quant_method="fbgemm_fp8"), True),
        (compressed(dict(type="int", num_bits=8), num_bits=8, strategy="channel"), True),
        (compressed(num_bits=8, strategy="channel"), False),
        (compressed(dict(type="int", num_bits=8)), False),
        (compressed(type="float", num_bits=8, strategy="channel"), False),
        (dict(quant_method="bitsandbytes", load_in_8bit=True), False),
        (MODELOPT, False),
    ],
)
def test_only_w8a8_asks_for_8_bit_activations(config, activations):
    assert said(config).scheme(f"model.layers.0.{Q}").activations == activations


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(quant_method="aqlm"), "'aqlm' is not supported"),
        (FP8 | dict(fmt="e5m2"), "fmt 'e5m2'"),
        (FP8 | dict(weight_block_size=[1, 32]), r"weight_block_size \[1, 32\]"),
        (GPTQ | dict(bits=3), "bits 3"),
        (GPTQ | dict(group_size=48), "group_size 48"),
        (GPTQ | dict(group_size=0), "group_size 0"),
        (GPTQ | dict(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        (GPTQ | dict(format="bitblas"), "format 'bitblas'"),
        (GPTQ | dict(is_marlin_format=True), "is_marlin_format"),
        (GPTQ | dict(pack_dtype="int16"), "pack_dtype 'int16'"),
        (GPTQ | dict(dynamic={".*q_proj": dict(bits=2)}), "q_proj.*bits 2"),
        (GPTQ | dict(dynamic={"(": {}}), "invalid regular expression"),
        (GPTQ | dict(dynamic=["q_proj"]), "dynamic.*invalid"),
        (dict(quant_method="gptq"), "lacks bits"),
        (AWQ | dict(version="gemv"), "version 'gemv'"),
        (AWQ | dict(backend="llm-awq"), "backend 'llm-awq'"),
        (AWQ | dict(bits=8), "bits 8"),
        (AUTO_ROUND | dict(data_type="mx_fp"), "data_type 'mx_fp'"),
        (AUTO_ROUND | dict(act_bits=8), "act_bits 8"),
        (AUTO_ROUND | dict(packing_format="auto_round:llm_compressor"), "packing_format"),
        (AUTO_ROUND | dict(spinquant_config=dict(r4=True)), "spinquant_config"),
        (MODELOPT | dict(quant_algo="NVFP4_AWQ"), "quant_algo 'NVFP4_AWQ'"),
        (MODELOPT | dict(pre_quant_scale=True), "pre_quant_scale"),
        (MODELOPT | dict(config_groups=dict(a=dict(weights=dict(pre_quant_scale=True)))), "pre_quant_scale"),
        (MODELOPT | dict(group_size=32), "group_size 32"),
        (BNB | dict(bnb_4bit_quant_type="af4"), "bnb_4bit_quant_type 'af4'"),
        (MLX | dict(bits=6), "bits 6"),
        (MLX | dict(mode="mxfp4"), "mode 'mxfp4'"),
        (MLX | {"lm_head": dict(bits=5)}, "lm_head.*bits 5"),
        (compressed(num_bits=6), "num_bits 6"),
        (compressed(strategy="block"), "strategy 'block'"),
        (compressed(type="float", num_bits=8, group_size=32), "strategy 'group'"),
        (compressed(type="float", num_bits=8, strategy="block", block_structure=[64, 64]), "block_structure"),
        (compressed(type="float", num_bits=8, strategy="tensor", symmetric=False), "symmetric False"),
        (compressed(type="float"), "group_size 128"),
        (compressed() | dict(format="marlin-24"), "format 'marlin-24'"),
        (compressed() | dict(format="dense"), "format 'dense'"),
        (compressed() | dict(sparsity_config=dict(format="sparse-24-bitmask")), "sparsity_config"),
        (compressed() | dict(transform_config=dict(config_groups=dict(u={}))), "transform_config"),
        (compressed() | dict(config_groups={}), "quantizes no weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_variant_is_refused_by_name(config, message):
    with pytest.raises(ConfigError, match=message) as caught:
        said(config)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["re:" + "(.*)" * 20 + r"\1\8[!?]"], "take over 0.2 seconds"),
        (["re:((a{999}){999}){999}"], "too large"),
        ([f"*.{i}.*" for i in range(50_000)], "too large"),
    ],
    ids=["backtracking", "repeats", "many"],
)
def test_patterns_cannot_hang_the_start(monkeypatch, patterns, message):
    monkeypatch.setattr(quantization_rules, "SECONDS", 0.2 if "seconds" in message else 10)
    with pytest.raises(ConfigError, match=message):
        said(compressed() | dict(ignore=patterns))


def test_a_large_model_may_list_most_of_its_experts():
    names = [
        f"model.layers.{i}.mlp.experts.{e}.{n}_proj" for i in range(48) for e in range(127) for n in ("up", "down")
    ]
    quantization = said(FP8 | dict(ignored_layers=names), num_hidden_layers=48, num_experts=128, mlp_only_layers=[])
    assert not any(map(quantization.scheme, names))
    assert quantization.scheme("model.layers.47.mlp.experts.127.up_proj")


def opened(folder, **options):
    return open_checkpoint(parse_options(folder, load_format="dummy", **options)).shape


@pytest.mark.parametrize("name", ["modelopt-nvfp4-moe", "gptq-dynamic-moe", "gptq-v2-act-order-moe"])
def test_a_tools_own_file_stands_in_for_config_json(tmp_path, name):
    bare = edited(FIXTURES[name], tmp_path, drop=["quantization_config"])
    if not list(bare.glob("*quant*.json")):  # as AutoGPTQ wrote it, with no method
        section = json.loads((FIXTURES[name] / "config.json").read_text())["quantization_config"]
        (bare / "quantize_config.json").write_text(
            json.dumps({k: v for k, v in section.items() if k != "quant_method"})
        )
    assert opened(bare).quantization == opened(FIXTURES[name]).quantization is not None


def test_a_shape_reaches_the_workers_whole():
    shape = opened(FIXTURES["ct-int-mixed"])
    assert {msgspec.msgpack.decode(msgspec.msgpack.encode(shape), type=ModelShape, dec_hook=decode_kind)} == {shape}


@pytest.mark.parametrize(("kind", "head"), [(kind, kind == "int4") for kind in AT_LOAD])
def test_quantization_at_load_covers_projections_and_the_head_on_request(tmp_path, kind, head):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    scheme = opened(tmp_path, quantization=kind, quantize_head=head).quantization.scheme
    stacked = {"model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"}
    assert set(map(scheme, at(ALL) | stacked)) == {AT_LOAD[kind]}
    assert scheme("model.layers.1.mlp.gate") is scheme("model.embed_tokens") is None
    assert scheme("lm_head") == (AT_LOAD[kind] if head else None)


def test_a_quantized_checkpoint_accepts_only_its_own_kind():
    blocks = opened(FIXTURES["fp8-block-moe"], quantization="fp8").quantization.scheme(f"model.layers.0.{Q}")
    assert blocks == Scheme("fp8", 128, 128, "32", activations=True, reader="fp8")
    for name, kind, head in [("awq", "fp8", False), ("ct-mxfp4-moe", "nvfp4", False), ("fp8-block-moe", "fp8", True)]:
        with pytest.raises(ConfigError, match=f"already quantized.*Drop --quantization {kind}"):
            opened(FIXTURES[name], quantization=kind, quantize_head=head)
