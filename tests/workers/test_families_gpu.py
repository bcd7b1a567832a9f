"""Layers of the published shapes on a GPU: the kernels against their torch references, through whole engines."""

import gc
import json
import zlib
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from hocket.runtime.planning import planner
from hocket.workers.loading.weights import RandomSource
from support import configs
from support.oracle import generate, random_prompts
from support.threads import threaded_llm

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
MODELS = (
    "DEEPSEEK_V2_LITE",
    "DEEPSEEK_V3",
    "GPT_OSS_20B",
    "GLM_45",
    "GEMMA3_1B",
    "QWEN35_4B",
    "QWEN35_35B",
    "QWEN3_NEXT",
)


def fill(self, part, out):
    """The same in every dtype, and large enough that each weight changes the answer."""
    generator = torch.Generator(out.device).manual_seed(zlib.crc32(repr(part).encode()))
    values = torch.randn(out.shape, generator=generator, device=out.device)
    if len(part.shape) > 1 and "bias" not in part.name:
        values *= part.shape[-1] ** -0.5
    else:
        values = 0.2 * values + ("norm" in part.name) - 3 * ("A_log" in part.name)
    out.copy_(values.bfloat16())


def started(folder, references, **options):
    gc.collect()
    torch.cuda.empty_cache()
    choose = planner.choose_kernels

    def chosen(shape, hardware, *rest):
        return choose(shape, replace(hardware, kind="cpu", capability=0) if references else hardware, *rest)

    sizes = dict(page_size=128, kv_cache_tokens=16384, max_num_seqs=32, max_num_batched_tokens=1024)
    with mock.patch.object(RandomSource, "fill", fill), mock.patch.object(planner, "choose_kernels", chosen):
        return threaded_llm(
            folder,
            device="cuda",
            load_format="dummy",
            skip_tokenizer_init=True,
            enforce_eager=references,
            **sizes,
            **options,
        )


@pytest.mark.parametrize(("name", "rounding"), [*((name, "off") for name in MODELS), ("DEEPSEEK_V3", "on")])
def test_the_kernels_are_as_near_to_float32_as_their_references_in_bfloat16(tmp_path, name, rounding):
    """One long prompt in chunks and alone, and then many at once. Medians, as a near tie may change an expert."""
    (tmp_path / "config.json").write_text(json.dumps(configs.two_layers(getattr(configs, name))))
    long, *short = random_prompts(1500, *range(20, 260, 12), vocabulary=4096)
    with started(tmp_path, False, quantize_activations=rounding) as llm:
        results = generate(llm, [long], max_tokens=160, logprobs=0) + generate(llm, short, max_tokens=8, logprobs=0)
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]

    def numbers(entries, text):
        return [entry[token].logprob for entry, token in zip(entries, text[-len(entries) :], strict=True)]

    def scored(**options):
        with started(tmp_path, True, **options) as llm:
            each = generate(llm, texts, max_tokens=1, prompt_logprobs=0)
        answers = (r.prompt_logprobs[len(own.prompt_token_ids) :] for r, own in zip(each, results, strict=True))
        return torch.tensor([x for answer, text in zip(answers, texts, strict=True) for x in numbers(answer, text)])

    ours = torch.tensor(
        [x for r, text in zip(results, texts, strict=True) for x in numbers(r.outputs[0].logprobs, text)]
    )
    exact, references = scored(dtype="float32", quantize_activations="off"), scored(quantize_activations=rounding)
    for label, part in ("alone", slice(160)), ("together", slice(160, None)):
        mine, theirs = ((x - exact)[part].abs().median() for x in (ours, references))
        print(f"\n{name}, {label}: median logprob error {mine:.4f} against the references' {theirs:.4f}")
        assert mine < 1.5 * theirs and exact[part].median() < -1
        assert theirs < (0.1 if rounding == "off" else 0.25)  # FP8 activations keep three bits.
