"""lm-eval scores a model through the HTTP server as it does through transformers."""

import pytest

from support.checkpoints import SMOLLM2
from support.http import KEY, MODEL, http_server
from support.threads import threaded_llm

pytestmark = pytest.mark.slow
DOCUMENTS = [
    dict(text="The capital of France is", choices=["Paris", "a small dog"], label=0),
    dict(text="One, two, three,", choices=["ten", "four"], label=1),
    dict(text="In Japanese, cat is written 猫 and dog is written", choices=["犬", "🐟 🐟"], label=0),
    dict(text="The opposite of hot is", choices=["cold", "hot and humid"], label=1),
]


def scores(model, **arguments):
    import datasets
    import lm_eval

    def task(kind, metric, **settings):
        return dict(
            task=kind,
            output_type=kind,
            custom_dataset=lambda **_: {"test": datasets.Dataset.from_list(DOCUMENTS)},
            test_split="test",
            doc_to_text="text",
            metric_list=[{"metric": metric}],
            **settings,
        )

    generation = dict(until=["\n", ". "], max_gen_toks=10, do_sample=False)
    tasks = [
        task("multiple_choice", "acc", doc_to_choice="choices", doc_to_target="label"),
        task("loglikelihood_rolling", "bits_per_byte", doc_to_target="text"),
        task("generate_until", "exact_match", doc_to_target=" {{choices[label]}}.", generation_kwargs=generation),
    ]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    run = lm_eval.simple_evaluate(model, arguments, tasks, task_manager=manager, device="cpu", batch_size=4)
    metrics = {key: value for result in run["results"].values() for key, value in result.items() if "," in key}
    return metrics, {
        kind: [r for sample in own for r in sample["filtered_resps"]] for kind, own in run["samples"].items()
    }


def test_lm_eval_gets_transformers_scores_and_answers(monkeypatch):
    pytest.importorskip("lm_eval.tasks")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with threaded_llm(SMOLLM2, dtype="float32", max_model_len=512) as llm, http_server(llm) as server:
        folder, url = str(llm._frontend.checkpoint.folder), f"{server.url}/v1/completions"
        metrics, answers = scores(
            "local-completions", pretrained=MODEL, tokenizer=folder, base_url=url, tokenizer_backend="huggingface"
        )
    expected_metrics, expected = scores("hf", pretrained=folder, dtype="float32")
    assert metrics == pytest.approx(expected_metrics, abs=1e-4) and 0 < metrics["acc,none"] < 1
    assert answers["generate_until"] == expected["generate_until"] and all(answers["generate_until"])
    assert answers["loglikelihood_rolling"] == pytest.approx(expected["loglikelihood_rolling"], abs=1e-3)
    assert answers["multiple_choice"] == [
        (pytest.approx(score, abs=1e-3), top) for score, top in expected["multiple_choice"]
    ]
    assert {top for _, top in answers["multiple_choice"]} == {True, False}
