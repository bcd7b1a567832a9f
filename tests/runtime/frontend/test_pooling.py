"""Embeddings and scores as users ask for them, against sentence-transformers and through real clients."""

import asyncio
import json
import shutil
import threading
from unittest import mock

import grpc
import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from hocket import AsyncClient, Client, ConfigError, RequestError
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.workers.runners.pooling import PoolingRunner
from support.checkpoints import edited
from support.encoders import texts, vectors
from support.http import MODEL, http_server, posted
from support.processes import wait_for
from support.rpc import grpc_server
from support.threads import ThreadLauncher, threaded_llm

TEXTS = [*texts(30, 1, 7, 88), "", " two  Words\n", "naïve 東京 🌊"]
SMALL = dict(max_num_batched_tokens=160, max_num_seqs=8)


@pytest.fixture(scope="module")
def embedder(encoder):
    with threaded_llm(encoder("bert"), **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker(encoder):
    with threaded_llm(encoder("bert reranker"), **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(encoder):
    return SentenceTransformer(str(encoder("bert"))).encode(TEXTS)


def test_every_pooling_mode_and_a_default_prompt_are_those_of_sentence_transformers(encoder, tmp_path):
    modules = Transformer(str(encoder("roberta")), max_seq_length=20), Pooling(72, Pooling.POOLING_MODES[::-1])
    model = SentenceTransformer(modules=[*modules, Normalize()], prompts={"q": "find "}, default_prompt_name="q")
    model.save(str(tmp_path))
    with threaded_llm(tmp_path) as llm:
        got = vectors(llm.embed(TEXTS, truncate_prompt_tokens=-1))
        with pytest.raises(RequestError, match=r"length is 20 tokens.* input 0 resulted in 37 tokens"):
            llm.embed(TEXTS)
    torch.testing.assert_close(got, torch.tensor(model.encode(TEXTS)), atol=1e-5, rtol=0)


def older_files(source, folder, **pooling):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    files = {
        "modules.json": [
            dict(idx=i, name=str(i), path=path, type=f"sentence_transformers.models.{kind}")
            for i, (path, kind) in enumerate(modules)
        ],
        "1_Pooling/config.json": dict(word_embedding_dimension=72, **pooling),
        "sentence_bert_config.json": dict(max_seq_length=40, do_lower_case=True),
    }
    (shutil.copytree(source, folder, dirs_exist_ok=True) / "1_Pooling").mkdir()
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def test_the_older_files_are_read_too_and_a_longer_limit_may_be_asked_for(encoder, tmp_path):
    older_files(encoder("bert"), tmp_path, pooling_mode_mean_tokens=True, pooling_mode_cls_token=True)
    model = SentenceTransformer(str(tmp_path))
    with threaded_llm(tmp_path, max_model_len=90) as llm:
        cut, whole = vectors(llm.embed(TEXTS, truncate_prompt_tokens=40)), vectors(llm.embed(TEXTS))
    torch.testing.assert_close(cut, torch.tensor(model.encode(TEXTS)), atol=1e-5, rtol=0)
    model.max_seq_length = 90
    torch.testing.assert_close(whole, torch.tensor(model.encode(TEXTS)), atol=1e-5, rtol=0)


def test_an_array_holds_the_same_vectors_in_order_across_many_bundles(encoder, expected):
    with threaded_llm(encoder("bert"), max_num_seqs=4) as llm:
        got = llm.embed_array(TEXTS * 20)
        with pytest.raises(RequestError, match="input 600 is empty"):
            llm.embed_array([{"prompt_token_ids": [5]}] * 600 + [{"prompt_token_ids": []}])
        assert llm._frontend.load == 0
        assert llm.embed_array([]).shape == (0, 0) and np.allclose(llm.embed_array(TEXTS[0]), expected[:1], atol=1e-5)
    assert got.dtype == np.float32 and np.allclose(got, np.tile(expected, (20, 1)), atol=1e-5)


def test_a_tokenizer_may_be_only_a_list_of_words(encoder, embedder, expected, tmp_path):
    vocabulary = embedder.get_tokenizer().get_vocab()
    (edited(encoder("bert"), tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    with threaded_llm(tmp_path) as llm:
        assert np.allclose(vectors(llm.embed(TEXTS)), expected, atol=1e-5)


def test_a_module_or_a_mode_that_would_change_the_vector_is_refused(encoder, tmp_path):
    SentenceTransformer(modules=[Transformer(str(encoder("bert"))), Pooling(72), Dense(72, 8)]).save(
        str(tmp_path / "a")
    )
    with pytest.raises(ConfigError, match="has a Dense"):
        threaded_llm(tmp_path / "a")
    with pytest.raises(ConfigError, match="'median'"):
        threaded_llm(older_files(encoder("bert"), tmp_path / "b", pooling_mode="median"))


@pytest.mark.parametrize("kind", ["bert reranker", "roberta reranker"])
def test_pairs_are_cut_and_scored_as_by_sentence_transformers(encoder, tmp_path, kind):
    activation = (
        dict(sbert_ce_default_activation_function="torch.nn.modules.linear.Identity") if "bert " in kind else {}
    )
    lengths = [(a, b) for a in (3, 13, 14, 15, 28, 60) for b in (1, 13, 14, 15, 60)]
    pairs, model = [tuple(texts(*pair)) for pair in lengths], edited(encoder(kind), tmp_path, **activation)
    with threaded_llm(model) as llm:
        for most in 31, 32:
            got = [result.outputs.score for result in llm.score(*zip(*pairs, strict=True), truncate_prompt_tokens=most)]
            assert got == pytest.approx(CrossEncoder(str(model), max_length=most).predict(pairs).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["a", "a " * 89], {}, "length is 90 tokens.* input 1 resulted in 91 tokens"),
        (["a" * 20000], {}, "20000 characters"),
        (["a"] * 600 + ["\ud800"], {}, "input 600 is not valid Unicode"),
        ([{"prompt_token_ids": [1003]}], {}, "token id 1003"),
        ([{"prompt_token_ids": []}], {}, "input 0 is empty"),
        ([{"messages": [{"role": "user", "content": "a"}]}], {}, "must be text"),
        (["a"], dict(truncate_prompt_tokens=91), "truncate_prompt_tokens"),
        (["a"], dict(truncate_prompt_tokens=2), "special tokens"),
    ],
)
def test_a_bad_input_is_named_and_harms_no_later_one(embedder, expected, prompts, settings, message):
    with pytest.raises(RequestError, match=message):
        embedder.embed(prompts, **settings)
    assert embedder._frontend.load == 0 and embedder.embed([]) == []
    assert np.allclose(vectors(embedder.embed(TEXTS)), expected, atol=1e-5)


def test_a_model_says_what_it_can_do(embedder, reranker):
    for call, message in [
        (lambda: embedder.generate("a"), "cannot generate. It can only embed"),
        (lambda: embedder.score("a", "b"), "cannot rerank"),
        (lambda: reranker.embed("a"), "can only rerank"),
        (lambda: reranker.score(["a", "b"], ["c"] * 3), "2 queries and 3 documents"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()


def test_openais_client_gets_the_vectors_in_both_encodings(embedder, expected):
    ids = embedder.get_tokenizer()(TEXTS).input_ids
    with http_server(embedder) as server:
        create = server.client.embeddings.create
        for reply in create(model=MODEL, input=TEXTS), create(model=MODEL, input=ids, encoding_format="float"):
            assert np.allclose([one.embedding for one in reply.data], expected, atol=1e-5)
            assert [one.index for one in reply.data] == [*range(7)] and reply.usage.total_tokens == sum(map(len, ids))
        for alone in TEXTS[0], ids[0]:
            assert np.allclose(
                create(model=MODEL, input=alone, dimensions=72).data[0].embedding, expected[0], atol=1e-5
            )
        assert create(model=MODEL, input="a " * 99, extra_body=dict(truncate_prompt_tokens=-1)).usage.total_tokens == 90
        for wrong, field in (
            (dict(input="a " * 99), "input"),
            (dict(input=["a"] * 8193), "input"),
            (dict(input="a", dimensions=8), "dimensions"),
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                create(model=MODEL, **wrong)
            assert refusal.value.param == field
        metrics = server.service.metrics().decode()
    assert (
        'generated_tokens_total{replica="0"} 0.0' in metrics
        and f'kv_cache_usage_perc{{model_name="{MODEL}"}} 0.0' in metrics
    )


def test_documents_are_ranked_over_http_and_grpc(encoder, reranker):
    query, *documents = texts(5, 20, 3, 40, 9, 11)
    best = CrossEncoder(str(encoder("bert reranker"))).rank(query, documents, top_k=3)
    with http_server(reranker) as server:
        body = dict(query=query, documents=[{"text": documents[0]}, *documents[1:]], top_n=3)
        reply = server.client.post("/rerank", body=body, cast_to=object)
    with grpc_server(reranker) as server, Client(server.address) as client:
        results = client.rerank(query, documents, top_n=3)
        assert len(client.rerank(query, documents)) == 5
        for wrong, message in ([], "from 1 to 8192 documents"), (["a" * 2**13] * 2, "characters"), ([5], "documents"):
            with pytest.raises(RequestError, match=message):
                client.rerank("a" * 2**14, wrong)
    wanted = [(one["corpus_id"], pytest.approx(one["score"], abs=1e-5)) for one in best]
    assert [(one.index, one.relevance_score) for one in results] == wanted
    assert [(one["index"], one["relevance_score"]) for one in reply["results"]] == wanted
    assert [one["document"]["text"] for one in reply["results"]] == [documents[index] for index, _ in wanted]


def test_vllms_routes_score_pairs_and_rerank(encoder, reranker):
    a, b, c = texts(5, 20, 3)
    oracle = CrossEncoder(str(encoder("bert reranker")))
    with http_server(reranker) as server:

        def post(path, **body):
            return server.client.post(server.url + path, body=body, cast_to=object)

        for path, body, pairs in (
            ("/score", dict(text_1=a, text_2=[b, c]), [(a, b), (a, c)]),
            ("/v1/score", dict(queries=[a, b], documents=[b, c]), [(a, b), (b, c)]),
        ):
            scores = [entry["score"] for entry in post(path, **body)["data"]]
            assert scores == pytest.approx(oracle.predict(pairs).tolist(), abs=1e-5)
        for path in ("/rerank", "/v2/rerank"):
            (result,) = post(path, query=a, documents=[b])["results"]
            assert result["relevance_score"] == pytest.approx(float(oracle.predict([(a, b)])[0]), abs=1e-5)
        for wrong in (dict(queries=[a, b], documents=[c]), dict(documents=[c])):
            with pytest.raises(openai.BadRequestError) as refusal:
                post("/score", **wrong)
            assert refusal.value.param == "queries"


def test_grpc_embeds_texts_or_ids(embedder, expected):
    async def by_ids(address, prompts):
        async with AsyncClient(address) as client:
            return await client.embed([{"prompt_token_ids": ids} for ids in prompts])

    with (
        grpc_server(embedder) as server,
        Client(server.address) as client,
        grpc.insecure_channel(server.address) as raw,
    ):
        results = client.embed(TEXTS)
        again = asyncio.run(by_ids(server.address, [result.prompt_token_ids for result in results]))
        with pytest.raises(RequestError, match="not both"):
            client.embed(["a", {"prompt_token_ids": [5]}])
        with pytest.raises(grpc.RpcError) as refusal:
            raw.unary_unary("/hocket.v1.Inference/Embed")(pb.EmbedRequest(texts=["a"], model="x").SerializeToString())
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert np.allclose(vectors(results), expected, atol=1e-5) and np.allclose(vectors(again), expected, atol=1e-5)


def test_a_client_that_leaves_frees_its_texts(embedder):
    run, steps, go = PoolingRunner.run, [], threading.Event()

    def held(self, plan):
        steps.append(go.wait())
        return run(self, plan)

    with http_server(embedder) as server, mock.patch.object(PoolingRunner, "run", held):
        with posted(server, dict(input=["abc"] * 800), "/v1/embeddings"):
            wait_for(lambda: embedder._frontend.load == 400)
        wait_for(lambda: embedder._frontend.load == 0)
        go.set()
        embedder.embed("a")
    assert len(steps) < 20


def test_replicas_share_the_texts_and_one_that_fails_loses_none(encoder, expected, monkeypatch):
    monkeypatch.setattr("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher)
    run, runners = PoolingRunner.run, []

    def fragile(self, plan):
        runners.append(self)
        if len(runners) == 3:
            raise RuntimeError("a fault")
        return run(self, plan)

    with threaded_llm(encoder("bert"), replicas=2, recovery_timeout=60, **SMALL) as llm:
        monkeypatch.setattr(PoolingRunner, "run", fragile)
        got = vectors(llm.embed(TEXTS * 20))
        assert any("a fault" in replica.last_failure for replica in llm._frontend.replicas)
    assert np.allclose(got, np.tile(expected, (20, 1)), atol=1e-5) and len(set(runners)) > 1
