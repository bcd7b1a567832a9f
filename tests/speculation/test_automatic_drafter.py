"""A checkpoint that starts without its MTP layers must start when they turn out to be of no use."""

import logging
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import ConfigError, SamplingParams
from support.checkpoints import edited
from support.drafters import write_mtp
from support.engines import cpu_llm
from support.threads import threaded_llm


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, _ = write_mtp(tmp_path_factory.mktemp("mtp"), "glm4_moe")
    return folder


def assert_runs_without_drafter(model, caplog, reason, **options):
    with caplog.at_level(logging.WARNING), cpu_llm(model, skip_tokenizer_init=True, **options) as llm:
        plan = llm._frontend.ready.plan
        (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 2
    assert (plan.drafter, plan.max_model_len) == (None, 512)
    (warning,) = (record.getMessage() for record in caplog.records if "draft" in record.getMessage())
    assert reason in warning


def test_layers_of_the_wrong_shape_are_left_out_unless_they_were_asked_for(model, tmp_path, caplog):
    damage = {"model.layers.2.eh_proj.weight": torch.ones(2)}
    damaged = edited(model, tmp_path / "damaged")
    save_file(load_file(model / "model.safetensors") | damage, damaged / "model.safetensors")
    assert_runs_without_drafter(damaged, caplog, "eh_proj.weight has shape", pipeline_parallel_size=2)
    with pytest.raises(ConfigError, match="The drafter cannot be loaded"):
        threaded_llm(damaged, skip_tokenizer_init=True, speculative_config=dict(method="mtp"))


def test_layers_give_way_if_less_memory_is_free_than_planned(model, caplog):
    def room(worker, plan, num_layers):
        return 256 if plan.drafter else 512

    with mock.patch("hocket.workers.worker._room_for_cache", room):
        assert_runs_without_drafter(model, caplog, "--max-model-len 256")
