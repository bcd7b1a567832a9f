"""A NaN or an overflow fails the request that met it, with the cause, and no other."""

import queue
import shutil

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import LLM, Client, EngineError, SamplingParams
from hocket.runtime.frontend.choice import Stream
from support.http import LEGACY_COMPLETIONS, MODEL, http_server
from support.layouts import DEVICES
from support.oracle import generate, greedy, random_prompts
from support.rpc import grpc_server
from support.threads import threaded_llm

BAD_TOKEN = 1
CAUSE = "holds a NaN or an infinity"


def damaged(model, folder, suffix, index, value=torch.nan):
    """A copy in which the first tensor with that suffix has `value` at `index`."""
    copy = shutil.copytree(model, folder / "damaged")
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / "model.safetensors").items()}
    tensors[min(name for name in tensors if name.endswith(suffix))][index] = value
    save_file(tensors, copy / "model.safetensors")
    return copy


def start(model, device, **options):
    options = dict(page_size=16, kv_cache_tokens=2048, max_num_seqs=4, max_num_batched_tokens=256) | options
    return threaded_llm(model, **options) if device == "cpu" else LLM(model, device=device, **options)


@LEGACY_COMPLETIONS
def test_one_nan_weight_is_an_error_for_every_client_and_in_the_log(tiny, tmp_path, caplog):
    model = damaged(tiny(), tmp_path, "down_proj.weight", (3, 5))
    with start(model, "cpu") as llm, http_server(llm) as http, grpc_server(llm) as rpc, Client(rpc.address) as client:
        with pytest.raises(EngineError, match=f"{CAUSE}.*weights"):
            generate(llm, [[5, 6]], temperature=1, top_p=0.9, top_k=5, logprobs=1, n=2)
        with pytest.raises(openai.InternalServerError, match=CAUSE) as failure:
            http.client.completions.create(model=MODEL, prompt=[5, 6])
        assert failure.value.status_code == 500
        with pytest.raises(openai.APIError, match=CAUSE):
            list(http.client.completions.create(model=MODEL, prompt=[5, 6], stream=True))
        with pytest.raises(EngineError, match=f"INTERNAL.*{CAUSE}"):
            client.generate({"prompt_token_ids": [5, 6]})
        assert llm._frontend.healthy and llm._frontend.load == 0
    assert caplog.text.count(CAUSE) == 4


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_in_float16_names_the_dtype_that_avoids_it(tiny, tmp_path, device):
    model = damaged(tiny(), tmp_path, "post_attention_layernorm.weight", ..., 3e4)
    with start(model, device, dtype="float16") as llm, pytest.raises(EngineError, match="--dtype bfloat16"):
        generate(llm, [[5, 6, 7]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["mixtral", "qwen3_next"])
def test_a_request_with_a_nan_harms_none_that_shares_its_prefix_or_takes_its_row(tiny, tmp_path, family, device):
    healthy = tiny(family)
    model = damaged(healthy, tmp_path, "embed_tokens.weight", (BAD_TOKEN, 0))
    (prefix,) = random_prompts(40)
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    with start(model, device, dtype="float32") as llm:
        frontend = llm._frontend
        news = {"bad": queue.SimpleQueue(), "good": queue.SimpleQueue()}
        prompts = {"bad": [*prefix, BAD_TOKEN, 7], "good": [*prefix, 8]}
        # In one step, the second request reads the pages that the first writes.
        frontend.submit(
            [
                Stream(frontend.input_processor.accept({"prompt_token_ids": prompts[n]}, params), news[n].put)
                for n in news
            ]
        )
        assert CAUSE in str(news["bad"].get(timeout=60))
        tokens = []
        while len(tokens) < 5:
            tokens += news["good"].get(timeout=60).token_ids
        assert tokens == greedy(healthy, prompts["good"], 5)

        first, second = (generate(llm, [[*prefix, last]], max_tokens=5)[0] for last in (9, 10))
        assert first.outputs[0].token_ids == greedy(healthy, [*prefix, 9], 5)
        assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 32)


def test_an_embedding_with_a_nan_is_an_error(encoder, tmp_path):
    model = damaged(encoder("bert"), tmp_path, "word_embeddings.weight", (BAD_TOKEN, 0))
    with threaded_llm(model) as llm:
        with pytest.raises(EngineError, match=CAUSE):
            llm.embed([{"prompt_token_ids": [5, BAD_TOKEN]}])
        assert len(llm.embed([{"prompt_token_ids": [5, 6]}])) == 1
