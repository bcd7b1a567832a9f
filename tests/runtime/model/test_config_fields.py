"""Every field of transformers' config classes is applied, or refused by name, or changes nothing in transformers."""

import copy
import dataclasses
import json
import typing

import pytest
import torch
from transformers.initialization import no_init_weights
from transformers.modeling_rope_utils import RopeParameters

from hocket import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.table import read_shape
from support.checkpoints import FAMILIES, tiny_model
from support.encoders import KINDS, reference

# transformers reads these from any config, though no class declares them.
UNDECLARED = dict(
    is_causal=[False, True],
    per_layer_config=[{"1": {"rms_norm_eps": 0.1, "layer_norm_eps": 0.1, "layer_norm_epsilon": 0.1}}],
    original_max_position_embeddings=[32],
    partial_rotary_factor=[0.75],
    rope_theta=[77.0],
    rope_scaling=[dict(rope_type="linear", factor=3.0)],
    sliding_window=[5],
    attention_chunk_size=[5],
)
SCALINGS = [
    dict(rope_type="linear", factor=2.0),
    dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128, mscale=0.9, mscale_all_dim=0.7),
    dict(rope_type="llama3", factor=4.0, original_max_position_embeddings=64, low_freq_factor=1, high_freq_factor=4),
]
OTHER_TEXTS = dict(
    dense_act_fn="gelu",
    dtype="bfloat16",
    feed_forward_proj="gated-silu",
    hidden_act="gelu_new",
    hidden_activation="silu",
    problem_type="regression",
    rope_type="dynamic",
    topk_method="greedy",
)
NOT_SETTINGS = {"architectures", "model_type", "transformers_version", "_name_or_path"}
IDS = torch.arange(2, 42)[None]


def other_values(name, value):
    if name in OTHER_TEXTS:
        return [OTHER_TEXTS[name]]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 2 or 1]
    if isinstance(value, float):
        return [value * 3 or 0.5]
    if name == "layer_types":
        return [["full_attention"] * len(value), [*value[1:], "sliding_attention"]]
    if isinstance(value, list):
        return [[0]]
    return [2, 0.5, True, False] if value is None else []


def edits_of(config):
    """Pairs of a field's path and another value for it."""
    values = config.to_dict()
    fields = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)} | values
    for name, value in fields.items():
        if name not in NOT_SETTINGS:
            yield from (((name,), other) for other in other_values(name, value))
    for name, others in UNDECLARED.items():
        yield from (((name,), other) for other in others if other != fields.get(name))
    rope = values.get("rope_parameters", {})
    paths = [("rope_parameters", kind) for kind in rope] if "full_attention" in rope else [("rope_parameters",)]
    for path in paths if rope else []:
        settings = rope[path[1]] if path[1:] else rope
        for name in typing.get_type_hints(RopeParameters):
            yield from (((*path, name), other) for other in other_values(name, settings.get(name)))


def with_edits(values, edits):
    values = copy.deepcopy(values)
    for (*parents, name), value in edits:
        section = values
        for parent in parents:
            section = section[parent]
        section[name] = copy.deepcopy(value)
    return values


def saved_values(model):
    return json.loads(model.config.to_json_string(use_diff=False)) | {"architectures": [type(model).__name__]}


def reading(values):
    try:
        return read_shape(ConfigFile("config.json", values))
    except ConfigError as error:
        return str(error)


@torch.no_grad()
def result(model, values):
    """What transformers computes from the model's weights under that config. None if it cannot."""
    try:
        with no_init_weights():
            rebuilt = type(model)(type(model.config).from_dict(copy.deepcopy(values))).eval()
        rebuilt.tie_weights()
        rebuilt.load_state_dict(model.state_dict())
        inputs = dict(decoder_input_ids=IDS) if model.config.is_encoder_decoder else {}
        output = rebuilt(IDS, **inputs, return_dict=True)
        return output.logits if "logits" in output else output.last_hidden_state
    except Exception:
        return None


def edits_that_matter(model, values, expected, edits):
    """Those that change the result. Most change nothing, so they are tried many at a time."""
    distinct = len({path for path, _ in edits}) == len(edits)
    got = result(model, with_edits(values, edits)) if distinct else None
    if got is not None and got.shape == expected.shape and torch.allclose(got, expected, atol=1e-5):
        return []
    if len(edits) == 1:
        return [] if got is None else edits
    return [edit for half in (edits[::2], edits[1::2]) for edit in edits_that_matter(model, values, expected, half)]


def transformers_config(model, values):
    """None if transformers refuses the values."""
    try:
        return type(model.config).from_dict(copy.deepcopy(values))
    except Exception:
        return None


def assert_nothing_is_ignored(model, keep=lambda path: True):
    values = saved_values(model)
    shape = reading(values)
    expected = result(model, values)
    assert not isinstance(shape, str) and expected is not None
    edits = [edit for edit in edits_of(model.config) if keep(edit[0])]
    ignored = [edit for edit in edits if reading(with_edits(values, [edit])) == shape]
    assert len(ignored) < len(edits)
    ignored = [edit for edit in ignored if transformers_config(model, with_edits(values, [edit]))]
    assert edits_that_matter(model, values, expected, ignored) == []


@pytest.mark.parametrize("family", FAMILIES)
def test_no_field_of_a_decoder_is_ignored(family):
    assert_nothing_is_ignored(tiny_model(family))


@pytest.mark.parametrize("kind", KINDS)
def test_no_field_of_an_encoder_is_ignored(encoder, kind):
    assert_nothing_is_ignored(reference(encoder(kind)))


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_no_field_of_a_rope_scaling_is_ignored(scaling):
    model = tiny_model("llama", rope_parameters=scaling | dict(rope_theta=1e4))
    assert_nothing_is_ignored(model, lambda path: "rope" in path[0] or "position" in path[0])


@pytest.mark.parametrize("family", [*FAMILIES, *KINDS])
def test_an_absent_field_means_what_it_means_to_transformers(encoder, family):
    model = tiny_model(family) if family in FAMILIES else reference(encoder(family))
    values = saved_values(model)
    wrong = []
    for name in values.keys() - NOT_SETTINGS - {"num_nextn_predict_layers"}:  # Only a drafter runs those layers.
        lacking = {key: value for key, value in values.items() if key != name}
        ours = reading(lacking)
        if isinstance(ours, str) or not (completed := transformers_config(model, lacking)):
            continue
        theirs = reading(json.loads(completed.to_json_string(use_diff=False)))
        # Without a result the weights do not fit transformers' default, and the loader checks their shapes too.
        if ours != theirs and result(model, lacking) is not None:
            wrong.append(name)
    assert wrong == []
