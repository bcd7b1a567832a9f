import json
import re

import pytest
import torch
from msgspec.structs import astuple
from safetensors.torch import load_file

from hocket import ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import parse_options
from hocket.workers.loading.formats.table import CACHE_SCALES, READERS, read
from support.quantized import FIXTURES, DictModule, dequantize, projections

LAYER = "model.layers.0."
DOWN = LAYER + "mlp.down_proj"


class Fixture:
    def __init__(self, name):
        self.shape = open_checkpoint(parse_options(FIXTURES[name], skip_tokenizer_init=True)).shape
        self.tensors, self.projections = load_file(FIXTURES[name] / "model.safetensors"), projections(name)

    def sizes(self):
        """Each matrix's outputs and inputs, with experts taken one by one."""
        shape, hidden = self.shape, self.shape.hidden_size
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        sizes = {"self_attn.q_proj": (q, hidden), "self_attn.o_proj": (hidden, q)}
        sizes |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (kv, hidden))
        mlps, inner = [("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")], shape.intermediate_size
        if experts := shape.experts:
            spelling = next(one for one in experts.spellings if one.gate.endswith("{}.gate_proj.weight"))
            router, *names = (name.removesuffix(".weight") for name in astuple(spelling))
            mlps, inner = [[name.format(i) for name in names] for i in range(experts.count)], experts.intermediate_size
            sizes[router] = experts.count, hidden
        for gate, up, down in mlps:
            sizes |= {gate: (inner, hidden), up: (inner, hidden), down: (hidden, inner)}
        ends = ["model.embed_tokens"] + ["lm_head"] * (not shape.tied_head)
        return {LAYER + name: size for name, size in sizes.items()} | dict.fromkeys(ends, (shape.vocab_size, hidden))

    def module(self, name):
        if (expert := re.search(r"experts\.(\d+)", name)) and any("switch_mlp" in key for key in self.tensors):
            return DictModule(self.tensors, name.replace(expert[0], "switch_mlp"), *self.sizes()[name], int(expert[1]))
        return DictModule(self.tensors, name, *self.sizes()[name])

    def read(self, name):
        module = self.module(name)
        return read(module, self.shape.quantization.stored_scheme(module.name))

    def check(self, name, stored):
        (signs, products), (outputs, inputs) = self.projections[name], self.sizes()[name]
        values = dequantize(stored, outputs, inputs)
        found = torch.cat([values @ signs[outputs:], signs[:outputs] @ values])
        torch.testing.assert_close(found, products, rtol=0, atol=2e-6 * float(products.abs().max()))


@pytest.mark.parametrize("name", FIXTURES)
def test_a_checkpoint_dequantizes_to_its_tools_values(name):
    fixture, used, quantized = Fixture(name), set(), set()
    for matrix in fixture.sizes():
        module, said = fixture.module(matrix), fixture.shape.quantization
        stored = (scheme := said.stored_scheme(module.name)) and read(module, scheme)
        assert (said.scheme(module.name) is None) == (stored is None), matrix
        if stored:
            fixture.check(matrix, stored)
            assert (stored.zeros is None, stored.groups is None) == (not stored.scheme.zero, not stored.scheme.shuffled)
            quantized.add(matrix)
        used |= module.used if stored else {f"{module.name}.weight"}
    assert quantized == fixture.projections.keys()
    assert not [
        key for key in fixture.tensors.keys() - used if not key.endswith(("norm.weight", "bias", *CACHE_SCALES))
    ]


def test_every_reader_has_a_fixture():
    said = [Fixture(name).shape.quantization for name in FIXTURES]
    assert {one.stored_scheme(LAYER + "self_attn.q_proj").reader for one in said} == READERS.keys()


@pytest.mark.parametrize("name", ["gptq-act-order", "ct-w4a16-act-order"])
def test_act_order_scatters_groups_and_must_leave_them_whole(name):
    fixture = Fixture(name)
    assert (fixture.read(DOWN).groups.diff() != 0).sum() > 100
    (key,) = (key for key in fixture.tensors if key.startswith(DOWN) and key.endswith("g_idx"))
    fixture.tensors[key][0] += 1
    with pytest.raises(ConfigError, match=r"g_idx does not put \d+ inputs in each group"):
        fixture.read(DOWN)
    del fixture.tensors[key]
    with pytest.raises(ConfigError, match=r"lacks .*g_idx"):
        fixture.read(DOWN)


def test_a_gptq_zero_of_nought_survives_version_1():
    assert Fixture("gptq-act-order").read(DOWN).zeros[2].tolist() == [0, 0, 0]  # That row has no negative weight.


def test_symmetric_gptq_needs_no_zeros_unless_its_tensors_say_otherwise():
    fixture, name = Fixture("gptq-dynamic-moe"), LAYER + "self_attn.q_proj"
    assert fixture.read(name).zeros is None
    fixture.tensors[f"{name}.qzeros"][1, 0] = 0x77777727
    assert fixture.read(name).zeros[:3, 1].tolist() == [8, 3, 8]


@pytest.mark.parametrize("name", [name for name in FIXTURES if "moe" not in name])
def test_any_needed_tensor_that_is_missing_cut_or_retyped_is_named(name):
    fixture = Fixture(name)
    optional = ("bias", "input_scale", "input_zero_point", "input_global_scale")
    keys = [key for key in fixture.tensors if key.startswith(DOWN) and not key.endswith(optional)]
    assert len(keys) > 1
    for key in keys:
        whole = fixture.tensors[key]
        for wrong in (torch.cat([whole.flatten()] * 2), torch.zeros(whole.shape, dtype=torch.int16), None):
            fixture.tensors[key] = wrong
            if wrong is None:
                del fixture.tensors[key]
                if key.endswith(("weight_shape", "weight_format")):  # Early versions wrote none.
                    continue
            with pytest.raises(ConfigError, match=DOWN):
                fixture.read(DOWN)
        fixture.tensors[key] = whole


def restated(**changes):
    def change(tensor):
        return torch.tensor(list(json.dumps(json.loads(bytes(tensor.tolist())) | changes).encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        ("ct-nvfp4", "weight_global_scale", torch.zeros_like, "must be positive"),
        ("modelopt-nvfp4", "weight_scale_2", lambda scale: scale * torch.nan, "must be positive"),
        ("ct-w4a16-asymmetric", "weight_shape", lambda shape: shape - 1, r"\[127, 383\].*implies \[128, 384\]"),
        ("bnb-int8", "weight_format", lambda kind: kind + 2, "tiled layout"),
        ("bnb-fp4", "weight.quant_map", lambda table: table.flip(0), "not the table of fp4"),
        ("bnb-fp4", "weight.quant_state.bitsandbytes__fp4", restated(shape=[384, 128]), "implies"),
        ("bnb-fp4", "weight.quant_state.bitsandbytes__fp4", restated(blocksize=256), "straddle rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_contradicts_the_format_is_named(name, suffix, change, message):
    fixture = Fixture(name)
    fixture.tensors[f"{DOWN}.{suffix}"] = change(fixture.tensors[f"{DOWN}.{suffix}"])
    with pytest.raises(ConfigError, match=message):
        fixture.read(DOWN)


def test_zeros_beside_symmetric_weights_must_be_nought():
    fixture = Fixture("ct-int8-smoothquant")
    zeros = fixture.tensors[f"{DOWN}.weight_zero_point"] = torch.zeros(128, 1, dtype=torch.int8)
    fixture.check(DOWN, fixture.read(DOWN))
    zeros[5] = 1
    with pytest.raises(ConfigError, match="symmetric"):
        fixture.read(DOWN)


def test_bitsandbytes_codes_may_pose_as_floats():
    fixture = Fixture("bnb-fp4")
    fixture.tensors[f"{DOWN}.weight"] = fixture.tensors[f"{DOWN}.weight"].view(-1, 2).view(torch.bfloat16)
    fixture.check(DOWN, fixture.read(DOWN))


@pytest.mark.parametrize("name", ["ct-fp8-tensor", "ct-nvfp4", "ct-nvfp4a16-moe"])
def test_matrices_that_are_fused_keep_their_own_tensor_scales(name):
    fixture, mlp = Fixture(name), "mlp.experts.0" if "moe" in name else "mlp"
    for pair in (("self_attn.q_proj", "self_attn.k_proj"), (f"{mlp}.gate_proj", f"{mlp}.up_proj")):
        matrices = [fixture.read(LAYER + matrix) for matrix in pair]
        large, small = (stored.gain if stored.scheme.group else float(stored.scales) for stored in matrices)
        assert large > 2 * small
