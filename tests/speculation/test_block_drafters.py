"""DFlash and DSpark against the logits that their reference implementations recorded, and the configs they refuse."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.speculation.masks import write_masks, write_masks_torch
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.drafters.dflash import read_dflash
from hocket.runtime.model.families.table import read_shape
from hocket.workers.drafters.dflash import DFlashDrafter
from hocket.workers.drafters.dspark import DSparkDrafter
from support.block_drafters import BLOCK_DRAFTERS, FIXTURES, TARGET, drafter_folder
from support.engines import cpu_llm
from support.layouts import layout
from support.oracle import generate
from support.tensors import ints


class RecordingBatch:
    """Passes everything on to the runner's batch, and notes (anchor position, draft index, logits) for each draft."""

    def __init__(self, batch, records):
        self._batch = batch
        self._records = records

    def __getattr__(self, name):
        return getattr(self._batch, name)

    def sample(self, logits, index):
        for slot, request_logits in zip(self.slots.tolist(), logits, strict=True):
            if slot >= 0:
                self._records.append((int(self.sampling.lengths[slot]), index, request_logits.clone()))
        return self._batch.sample(logits, index)


def recording(drafter_class, records):
    propose = drafter_class.propose
    return mock.patch.object(
        drafter_class, "propose", lambda self, batch, *rest: propose(self, RecordingBatch(batch, records), *rest)
    )


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, "") for name in BLOCK_DRAFTERS),
        ("speculators-dspark-pruned", "tp2"),
        pytest.param("dflash", "tp3 pp2", marks=pytest.mark.slow),
    ],
)
def test_every_blocks_logits_are_those_of_the_reference(name, ranks, tmp_path):
    folder = drafter_folder(name, tmp_path)
    recorded = load_file(folder / "expected.bin")
    prompt = recorded["prompt"].tolist()
    answer = recorded["answer"].tolist()
    expected = recorded["logits"]  # [tokens of the answer before the anchor, drafts, vocabulary]
    records = []
    with (
        recording(DFlashDrafter, records),
        recording(DSparkDrafter, records),
        cpu_llm(
            str(TARGET),
            speculative_config={"model": str(folder), "adaptive": False},
            dtype="float32",
            skip_tokenizer_init=True,
            max_num_batched_tokens=20,  # The prompt takes two steps.
            kv_cache_tokens=512,
            **layout(ranks),
        ) as llm,
    ):
        (alone,) = generate(llm, [prompt], max_tokens=len(answer))
        blocks_alone = {position - len(prompt) for position, _, _ in records}
        together = generate(llm, [prompt + answer[:known] for known in (1, 2, 4)], max_tokens=5)

    assert alone.outputs[0].token_ids == answer
    assert [result.num_cached_tokens for result in together] == [16] * 3
    # The first block's drafts are all rejected, and the anchor of a later one leaps over an accepted draft.
    assert {0, 1} <= blocks_alone and not {2, 3, 4} <= blocks_alone
    assert {index for _, index, _ in records} == set(range(expected.shape[1]))
    for position, index, logits in records:
        block = position - len(prompt)
        if block < len(expected):
            torch.testing.assert_close(logits, expected[block, index], atol=2e-4, rtol=0)


@pytest.mark.parametrize("kernel", [write_masks, write_masks_torch])
def test_masks_follow_each_anchor_and_spare_padding(kernel):
    ids = ints([[1] * 6] * 3)
    tokens = Tokens(
        slots=ints([1] * 3 + [0] * 3 + [-1] * 3), positions=ints([3, 4, 5, 1, 2, 3, 0, 1, 2]), page_table=ids
    )
    kernel(ids[1:], tokens, 3, 9)
    assert ids.tolist() == [[1, 1, 1, 1, 1, 1], [1, 1, 9, 9, 1, 1], [1, 1, 1, 1, 9, 9]]


def read(name, **changes):
    """A setting is changed where the fixture has it, or else added at the top."""
    values = json.loads((FIXTURES / name / "config.json").read_text())
    sections = [values[key] for key in ("dflash_config", "transformer_layer_config") if key in values]
    for key, value in changes.items():
        next((section for section in sections if key in section), values)[key] = value
    target = read_shape(ConfigFile.read(TARGET / "config.json"))
    return read_dflash(target, ConfigFile("config.json", values), None)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dflash", dict(vocab_size=2000), "vocabulary of 2000 tokens, and the model has 1003"),
        ("dflash", dict(hidden_size=64), "hidden size of 64, and the model's is 32"),
        ("dflash", dict(num_target_layers=36), "model of 36 layers, and this one has 4"),
        ("dflash", dict(target_layer_ids=[0, 4]), "the model has 4 layers"),
        ("dflash", dict(mask_token_id=1003), "mask_token_id"),
        ("dflash", dict(block_size=32), "block_size"),
        ("dflash", dict(architectures=["DFlash2DraftModel"]), "DFlash2DraftModel"),
        ("dflash", dict(final_logit_softcapping=30), "final_logit_softcapping"),
        ("dflash", dict(attention_value_scale=0.7), "attention_value_scale"),
        ("dflash", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("dflash", dict(sliding_window=None), "needs sliding_window"),
        ("dflash", dict(layer_types=None), "needs layer_types"),
        ("speculators-dflash", dict(aux_hidden_state_layer_ids=[1, 9]), "the model has 4 layers"),
        ("speculators-dflash", dict(speculators_model_type="dflash2"), "dflash2"),
        ("speculators-dspark", dict(markov_head_type="rnn"), "markov_head_type"),
    ],
)
def test_a_drafter_that_cannot_run_as_it_was_trained_is_refused_with_the_cause(name, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        read(name, **changes)


def test_settings_that_no_fixture_has_are_applied():
    assert read("dflash", is_causal=True).causal_layers == {0, 1}
    assert read("dflash", causal=False).causal_layers == set()
    assert read("speculators-dflash", model_type="llama").shape.layer_specs[0].attention.qk_norm
    without_markov_head = read("speculators-dspark", markov_rank=0)
    assert (without_markov_head.method, without_markov_head.max_drafts) == ("dflash", 4)
