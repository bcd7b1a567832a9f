"""BERT, RoBERTa and T5 through whole engines, against transformers."""

import contextlib
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import LLM, ConfigError, RequestError, SamplingParams
from hocket.runtime.planning import planner
from hocket.runtime.planning.hardware import PROFILES
from support import encoders
from support.checkpoints import edited
from support.commands import hocket_in_process
from support.compiles import compiling_nothing
from support.encoders import texts, vectors
from support.engines import cpu_llm
from support.layouts import DEVICES, layout, slow
from support.oracle import generate, random_prompts
from support.threads import threaded_llm

SMALL = dict(dtype="float32", max_num_batched_tokens=160, max_num_seqs=8)


@contextlib.contextmanager
def engine(model, device="cpu", name="tp1", **options):
    """It holds the weights that were planned, and compiles nothing once it has started."""
    on_gpus = threaded_llm if name == "tp1" else LLM
    start = cpu_llm if device == "cpu" else on_gpus
    options = SMALL | layout(name) | dict(device=device, launcher="local", page_size=16) | options
    with start(model, **options) as llm, compiling_nothing(device):
        ready = llm._frontend.ready
        assert [worker.weight_bytes for worker in ready.workers] == [rank.weights for rank in ready.plan.memory]
        yield llm


def assert_answers(llm, model, prompts, count, **settings):
    for prompt, result in zip(prompts, generate(llm, prompts, max_tokens=count, logprobs=0, **settings), strict=True):
        (tokens, logprobs), got = encoders.answer(model, prompt, count, **settings), result.outputs[0]
        assert (result.prompt_token_ids, got.token_ids, result.num_cached_tokens) == (prompt, tokens, 0)
        assert [entry[t].logprob for entry, t in zip(got.logprobs, tokens, strict=True)] == pytest.approx(
            logprobs, abs=2e-4
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "name"), [("roberta", "tp1"), ("bert", "tp1"), ("bert", "tp2 dp2 on"), slow("bert", "pp2")]
)
def test_an_embedding_is_the_mean_of_transformers_states_whatever_lies_beside_it(encoder, kind, name, device):
    prompts = random_prompts(88, 1, 2, 17, 64, 65, *[3] * 20, 40)
    prompts[3][4:6] = prompts[-1][:2] = 1, 1  # RoBERTa's padding
    with engine(encoder(kind), device, name) as llm:
        results = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts])
    assert [result.prompt_token_ids for result in results] == prompts
    torch.testing.assert_close(vectors(results), encoders.mean_states(encoder(kind), prompts), atol=2e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "name"), [("bert reranker", "tp2"), ("roberta reranker", "tp1")])
def test_scores_are_transformers(encoder, kind, name, device):
    query, *documents = texts(9, 70, 1, 33, 5)
    with engine(encoder(kind), device, name) as llm:
        got = [result.outputs.score for result in llm.score(query, documents)]
        assert llm.score([query] * 2, documents[:2])[1].outputs.score == pytest.approx(got[1], abs=1e-5)
    assert got == pytest.approx(encoders.scores(encoder(kind), query, documents).tolist(), abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "name"), [("t5", "tp1"), ("flan", "tp2 dp2 on"), slow("t5", "pp3")])
def test_t5_gives_transformers_tokens_also_when_it_is_preempted(encoder, kind, name, device):
    model, sizes = encoder(kind), dict(kv_cache_tokens=112, max_num_batched_tokens=48)
    with engine(model, device, name, **sizes) as llm:
        assert_answers(llm, model, random_prompts(48, 48, 1, 16), 4)
        assert_answers(llm, model, random_prompts(5, 9, 14, 3) * llm._frontend.ready.parallel.dp_size, 36)
        assert llm._frontend.stats.preemptions > 0
        assert_answers(llm, model, [list(range(2, 1003, 21))], 12, repetition_penalty=1.7)


@pytest.mark.slow
def test_the_kernels_give_the_same_in_the_interpreter(encoder):
    choose, (prompt, other) = planner.choose_kernels, random_prompts(19, 3)
    with mock.patch.object(planner, "choose_kernels", lambda shape, _, *rest: choose(shape, PROFILES["h100"], *rest)):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with engine(encoder("t5"), device, kv_cache_tokens=64) as llm:
            assert_answers(llm, encoder("t5"), [prompt, other], 2)
        with engine(encoder("bert"), device) as llm:
            got = vectors(llm.embed([{"prompt_token_ids": ids} for ids in (prompt, other)]))
    torch.testing.assert_close(got, encoders.mean_states(encoder("bert"), [prompt, other]), atol=2e-5, rtol=0)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_bert_base_in_16_bits_is_as_near_to_float32_as_in_transformers(tmp_path, dtype):
    from transformers import BertConfig, BertModel

    BertModel(BertConfig(num_hidden_layers=3)).save_pretrained(tmp_path)
    prompts = random_prompts(512, *range(5, 500, 45), vocabulary=30522)
    with threaded_llm(tmp_path, device="cuda", dtype=dtype, skip_tokenizer_init=True) as llm:
        got = vectors(llm.embed([{"prompt_token_ids": prompt} for prompt in prompts * 6]))[-len(prompts) :]
    with torch.device("cuda"):
        exact, theirs = (
            encoders.mean_states(tmp_path, prompts, d).cpu() for d in (torch.float32, getattr(torch, dtype))
        )
    assert (got - exact).norm() < 1.3 * (theirs - exact).norm()


def test_t5_refuses_what_its_encoder_cannot_do_and_starts_its_text_without_a_space(encoder):
    with engine(encoder("t5"), max_num_batched_tokens=20, kv_cache_tokens=64) as llm:
        with pytest.raises(RequestError, match="21 tokens, and the encoder reads at most 20"):
            generate(llm, random_prompts(21))
        with pytest.raises(RequestError, match="prompt_logprobs"):
            generate(llm, random_prompts(5), prompt_logprobs=0)
        with pytest.raises(RequestError, match="cannot embed"):
            llm.embed("abc")
        (answer,) = llm.generate("abc", SamplingParams(temperature=0, max_tokens=None, ignore_eos=True))[0].outputs
        assert len(answer.token_ids) == 64 - 1 - len(llm.get_tokenizer()("abc").input_ids)
        assert answer.text == llm.get_tokenizer().decode(answer.token_ids, skip_special_tokens=True)


def test_older_names_and_the_heads_for_training_change_nothing(encoder, tmp_path):
    def older(name):
        return "bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    tensors = {older(name): x.clone() for name, x in load_file(encoder("bert") / "model.safetensors").items()}
    tensors |= {"cls.predictions.bias": torch.ones(3), "bert.embeddings.position_ids": torch.arange(90)}
    save_file(tensors, edited(encoder("bert"), tmp_path, architectures=["BertForMaskedLM"]) / "model.safetensors")
    with engine(tmp_path) as llm:
        got = vectors(llm.embed({"prompt_token_ids": [5, 6, 7]}))
    torch.testing.assert_close(got, encoders.mean_states(encoder("bert"), [[5, 6, 7]]), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "options", "message"),
    [
        ("bert", dict(position_embedding_type="relative_key"), {}, "position_embedding_type"),
        ("bert", dict(num_hidden_layers=1), {}, "encoder.layer.1"),
        ("bert", dict(hidden_act="mish"), {}, "'mish'"),
        ("bert", dict(quantization_config=dict(quant_method="fp8")), {}, "quantized"),
        ("bert", {}, dict(quantization="fp8"), "--quantization"),
        ("bert", {}, dict(max_model_len=90, max_num_batched_tokens=64), "--max-num-batched-tokens"),
        ("bert reranker", dict(id2label={"0": "no", "1": "yes"}), {}, "2 labels"),
        ("t5", {}, dict(kv_cache_dtype="int8"), "--kv-cache-dtype"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(encoder, tmp_path, kind, changes, options, message):
    with pytest.raises(ConfigError, match=message):
        threaded_llm(edited(encoder(kind), tmp_path, **changes), **options)


@pytest.mark.parametrize("kind", ["bert", "flan"])
def test_a_plan_gives_memory_and_kernels_but_no_speed(encoder, kind):
    plan = json.loads(hocket_in_process("plan", encoder(kind), "--gpu=h100", "--gpus=2", "--json").stdout)
    assert len(plan["ranks"]) == 2 and "varlen_attention" in plan["kernels"] and not plan["decode_limits"]
    assert "not modelled" in hocket_in_process("plan", encoder(kind), "--gpu=h100").stdout
