"""Between protobuf messages and hocket's own types, for the server and the clients alike."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from hocket.runtime.entries import bounded
from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.input_processor import Prompt, prompt_form
from hocket.runtime.outputs import (
    Delta,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RerankResult,
    TokenLogprobs,
    Usage,
)
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.rpc.chat_wire import decode_chat, encode_chat
from hocket.runtime.sampling_params import SamplingParams

SERVICE = "hocket.v1.Inference"
METHODS = {  # with one reply, by its type
    pb.EmbedResponse: "Embed",
    pb.RerankResponse: "Rerank",
    pb.Model: "GetModel",
    pb.ExpertLoad: "GetExpertLoad",
    pb.Status: "GetStatus",
}
# A mapping sends only its own keys, and leaves the rest to the checkpoint's generation_config.json.
Settings = SamplingParams | Mapping[str, Any] | None
M = TypeVar("M", bound=Message)


def encode_request(prompt: Prompt, params: Settings) -> pb.GenerateRequest:
    form, content = prompt_form(prompt)
    fields: dict[str, Any] = {form: content, "sampling": _encode_sampling({} if params is None else params)}
    if not isinstance(prompt, str):
        fields["cache_salt"] = prompt.get("cache_salt")
        if form == "messages":
            fields |= encode_chat(content, prompt.get("chat_template_kwargs"))
    return encoded(pb.GenerateRequest, **fields)


def encoded(kind: type[M], **fields: Any) -> M:
    request = kind()
    for name, value in fields.items():
        try:
            request.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise RequestError(f"{name} cannot be sent: {error}.") from None
    return request


def parsed(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise RequestError(f"The request is not a {kind.__name__}: {error}.") from None


def encode_embed(prompts: Prompt | Sequence[Prompt], truncate: int | None) -> pb.EmbedRequest:
    forms = [prompt_form(prompt) for prompt in ([prompts] if isinstance(prompts, str | Mapping) else prompts)]
    texts = [content for form, content in forms if form != "prompt_token_ids"]
    ids = [{"ids": content} for form, content in forms if form == "prompt_token_ids"]
    return encoded(pb.EmbedRequest, texts=texts, token_ids=ids, truncate_prompt_tokens=truncate)


def decode_embeddings(response: pb.EmbedResponse) -> list[EmbeddingRequestOutput]:
    name = uuid.uuid4().hex
    return [
        EmbeddingRequestOutput(f"{name}-{at}", EmbeddingOutput(list(one.values)), list(one.prompt_token_ids))
        for at, one in enumerate(response.embeddings)
    ]


def encode_rerank(query: str, documents: Sequence[str], top_n: int | None, truncate: int | None) -> pb.RerankRequest:
    listed = [documents] if isinstance(documents, str) else documents
    return encoded(pb.RerankRequest, query=query, documents=listed, top_n=top_n, truncate_prompt_tokens=truncate)


def decode_ranking(response: pb.RerankResponse) -> list[RerankResult]:
    return [RerankResult(result.index, result.relevance_score) for result in response.results]


def _encode_sampling(params: Any) -> dict[str, Any]:
    if isinstance(params, SamplingParams):
        given = dict(vars(params))
    elif isinstance(params, Mapping) and params.keys() <= SamplingParams.__dataclass_fields__.keys():
        checked = dataclasses.replace(SamplingParams(max_tokens=None), **params)
        given = {name: getattr(checked, name) for name in params}
    else:
        raise RequestError("sampling_params must be SamplingParams, or a mapping with some of its fields.")
    if constraint := given.get("structured_outputs"):
        schema = None if constraint.json is None else constraint.schema
        given["structured_outputs"] = vars(constraint) | {"json": schema}
    return given


def decode_request(data: bytes, max_model_len: int) -> tuple[str, Prompt, dict[str, Any]]:
    """The model's name, the prompt, and those sampling settings that are set."""
    request = parsed(pb.GenerateRequest, data)
    prompt = {
        "prompt": request.prompt or None,
        "prompt_token_ids": request.prompt_token_ids or None,
        "cache_salt": request.cache_salt if request.HasField("cache_salt") else None,
        **decode_chat(request, max_model_len),
    }
    given = {"max_tokens": None, **_set_fields(request.sampling)}
    return request.model, prompt, given


def _set_fields(message: Any) -> dict[str, Any]:
    fields = {field.name: value for field, value in message.ListFields()}
    for name, kind in (("stop", list), ("stop_token_ids", list), ("choice", list), ("logit_bias", dict)):
        if name in fields:
            fields[name] = kind(bounded(name, fields[name]))
    if "structured_outputs" in fields:
        fields["structured_outputs"] = _set_fields(fields["structured_outputs"])
    return fields


def encode_delta(delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(index=delta.index, text=delta.text, token_ids=delta.token_ids)
    if delta.logprobs:
        response.logprobs.extend(map(_encode_logprobs, delta.logprobs))
    if delta.prompt_token_ids:
        response.prompt_token_ids.extend(delta.prompt_token_ids)
        response.prompt_logprobs.extend(map(_encode_logprobs, delta.prompt_logprobs or ()))
    if delta.finish_reason and delta.usage:
        response.finish_reason = delta.finish_reason
        response.usage.CopyFrom(pb.Usage(**dataclasses.asdict(delta.usage)))
        if isinstance(delta.stop_reason, str):
            response.stop_string = delta.stop_reason
        elif delta.stop_reason is not None:
            response.stop_token_id = delta.stop_reason
    return response


def decode_delta(response: pb.GenerateResponse) -> Delta:
    usage, ended, stopped_by = response.usage, response.finish_reason, response.WhichOneof("stop_reason")
    return Delta(
        index=response.index,
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=[_decode_logprobs(entry) for entry in response.logprobs] or None,
        finish_reason=ended or None,
        stop_reason=getattr(response, stopped_by) if stopped_by else None,
        usage=Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) if ended else None,
        prompt_token_ids=list(response.prompt_token_ids) or None,
        prompt_logprobs=[_decode_logprobs(entry) or None for entry in response.prompt_logprobs] or None,
    )


def decode_expert_load(load: pb.ExpertLoad) -> dict[int, list[int]]:
    return {layer.layer: list(layer.tokens) for layer in load.layers}


def decode_status(status: pb.Status) -> dict[str, Any]:
    """Protobuf's own JSON would turn 64-bit numbers into strings."""

    def plain(message: Any) -> dict[str, Any]:
        return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}

    return plain(status) | {"replicas": [*map(plain, status.replicas)], "workers": [*map(plain, status.workers)]}


def _encode_logprobs(entry: TokenLogprobs | None) -> pb.TokenLogprobs:
    return pb.TokenLogprobs(
        tokens=[pb.Logprob(token_id=token, **vars(value)) for token, value in (entry or {}).items()]
    )


def _decode_logprobs(entry: pb.TokenLogprobs) -> TokenLogprobs:
    return {
        token.token_id: Logprob(
            token.logprob, token.rank, token.decoded_token if token.HasField("decoded_token") else None
        )
        for token in entry.tokens
    }
