import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from hocket.runtime.model.cache_layout import MOST_TABLES, cache_layout
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.table import read_shape
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import PROFILES
from hocket.runtime.planning.planner import make_plan
from support.configs import QWEN3_30B

SHAPE = read_shape(ConfigFile("config", QWEN3_30B))


def with_windows(windows):
    """A model with a layer for each window."""
    layer = SHAPE.layer_specs[0]
    layers = [replace(layer, attention=replace(layer.attention, window=window)) for window in windows]
    return replace(SHAPE, layer_specs=tuple(layers))


@pytest.mark.parametrize(
    ("name", "head_bytes", "least"), [("fp8", 256, 1.99), ("int8", 264, 1.9), ("k8v4", 200, 2.4), ("int4", 136, 3.7)]
)
def test_a_quantized_cache_holds_more_tokens_scales_included(name, head_bytes, least):
    plain, plan = (
        make_plan(SHAPE, [PROFILES["h100"]], EngineOptions("m", kv_cache_dtype=each)) for each in ("auto", name)
    )
    assert plan.memory[0].token == 48 * 4 * head_bytes and plan.cache_tokens >= least * plain.cache_tokens


@pytest.mark.parametrize(
    ("windows", "tables"),
    [
        ([4096] * 32, (4096,)),
        ([128, None] * 18, (None, 128)),
        (([1024] * 5 + [None]) * 8, (None, 1024, 1024, 1024, 1024, 1024)),
        ([None] * 21 + [4096] * 7, (None, None, None, 4096)),
    ],
)
def test_usual_patterns_of_windows_waste_no_memory(windows, tables):
    layout = cache_layout(with_windows(windows), EngineOptions("m"))
    assert layout.windows == tables and layout.token_bytes(range(len(windows)), 1, (128, 128), 2) == len(windows) * 512


@given(st.lists(st.sampled_from([None, 16, 99]), min_size=1, max_size=70))
def test_every_layer_has_a_table_of_its_window_and_a_buffer_within_it(windows):
    options = EngineOptions("m", kv_cache_dtype="int4", kv_cache_8bit_layers="0,-1")
    layout = cache_layout(with_windows(windows), options)
    assert [layout.windows[table] for table in layout.tables.values()] == windows and len(layout.windows) <= MOST_TABLES
    assert (layout.windows[0] is None) == (None in windows)
    users = collections.Counter(zip(layout.tables.values(), layout.formats.values(), strict=True))
    buffers = layout.buffers(range(len(windows)))
    assert all(count <= buffers[held] for (_, held), count in users.items())
