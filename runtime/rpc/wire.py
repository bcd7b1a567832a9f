"""Converts between protobuf messages and hocket's own types, for the server and the clients alike."""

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
UNARY_METHODS = {  # The methods that return a single response, by its type.
    pb.EmbedResponse: "Embed",
    pb.RerankResponse: "Rerank",
    pb.Model: "GetModel",
    pb.ExpertLoad: "GetExpertLoad",
    pb.Status: "GetStatus",
}
# Sampling parameters as a client takes them.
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
    return _build(pb.GenerateRequest, **fields)


def _build(message_type: type[M], **fields: Any) -> M:
    """Sets one field at a time, so that an error can name the field."""
    request = message_type()
    for name, value in fields.items():
        try:
            request.MergeFrom(message_type(**{name: value}))
        except (TypeError, ValueError) as error:
            raise RequestError(f"{name} cannot be sent: {error}.") from None
    return request


def parse(message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise RequestError(f"The request is not a {message_type.__name__}: {error}.") from None


def encode_embed(prompts: Prompt | Sequence[Prompt], truncate: int | None) -> pb.EmbedRequest:
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    forms = [prompt_form(prompt) for prompt in prompts]
    texts = [content for form, content in forms if form != "prompt_token_ids"]
    ids = [{"ids": content} for form, content in forms if form == "prompt_token_ids"]
    return _build(pb.EmbedRequest, texts=texts, token_ids=ids, truncate_prompt_tokens=truncate)


def decode_embeddings(response: pb.EmbedResponse) -> list[EmbeddingRequestOutput]:
    call_id = uuid.uuid4().hex
    return [
        EmbeddingRequestOutput(
            request_id=f"{call_id}-{index}",
            outputs=EmbeddingOutput(list(embedding.values)),
            prompt_token_ids=list(embedding.prompt_token_ids),
        )
        for index, embedding in enumerate(response.embeddings)
    ]


def encode_rerank(query: str, documents: Sequence[str], top_n: int | None, truncate: int | None) -> pb.RerankRequest:
    listed = [documents] if isinstance(documents, str) else documents
    return _build(pb.RerankRequest, query=query, documents=listed, top_n=top_n, truncate_prompt_tokens=truncate)


def decode_ranking(response: pb.RerankResponse) -> list[RerankResult]:
    return [RerankResult(index=result.index, relevance_score=result.relevance_score) for result in response.results]


def _encode_sampling(params: Any) -> dict[str, Any]:
    if isinstance(params, SamplingParams):
        sampling_args = dict(vars(params))
    elif isinstance(params, Mapping) and params.keys() <= SamplingParams.__dataclass_fields__.keys():
        checked = dataclasses.replace(SamplingParams(max_tokens=None), **params)
        sampling_args = {name: getattr(checked, name) for name in params}
    else:
        raise RequestError("sampling_params must be SamplingParams, or a mapping with some of its fields.")
    for name in ("include_stop_str_in_output", "truncate_prompt_tokens"):
        if sampling_args.get(name):
            raise RequestError(f"{name} is not supported over gRPC. Use HTTP.")
    # The other fields that the message lacks are vLLM's, and ask for nothing.
    message_fields = pb.Sampling.DESCRIPTOR.fields_by_name
    sampling_args = {name: value for name, value in sampling_args.items() if name in message_fields}
    constraint = sampling_args.get("structured_outputs")
    if constraint:
        schema = None if constraint.json is None else constraint.schema
        sampling_args["structured_outputs"] = vars(constraint) | {"json": schema}
    return sampling_args


def decode_request(data: bytes, max_model_len: int) -> tuple[str, Prompt, dict[str, Any]]:
    """Returns the model's name, the prompt, and the arguments of SamplingParams that the request sets."""
    request = parse(pb.GenerateRequest, data)
    prompt = {
        "prompt": request.prompt or None,
        "prompt_token_ids": request.prompt_token_ids or None,
        "cache_salt": request.cache_salt if request.HasField("cache_salt") else None,
        **decode_chat(request, max_model_len),
    }
    sampling_args = {"max_tokens": None, **_set_fields(request.sampling)}
    return request.model, prompt, sampling_args


def _set_fields(message: Any) -> dict[str, Any]:
    """Returns the fields that a message sets, with protobuf's containers turned into lists and dicts."""
    fields = {field.name: value for field, value in message.ListFields()}
    for name, container in (("stop", list), ("stop_token_ids", list), ("choice", list), ("logit_bias", dict)):
        if name in fields:
            fields[name] = container(bounded(name, fields[name]))
    if "structured_outputs" in fields:
        fields["structured_outputs"] = _set_fields(fields["structured_outputs"])
    return fields


def encode_delta(delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(index=delta.index, text=delta.text, token_ids=delta.token_ids)
    if delta.num_accepted_draft_tokens:
        response.num_accepted_draft_tokens = delta.num_accepted_draft_tokens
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
    stop_field = response.WhichOneof("stop_reason")
    usage = None
    if response.finish_reason:
        usage = Usage(
            prompt_tokens=response.usage.prompt_tokens,
            completion_tokens=response.usage.completion_tokens,
            cached_tokens=response.usage.cached_tokens,
        )
    return Delta(
        index=response.index,
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=[_decode_logprobs(entry) for entry in response.logprobs] or None,
        finish_reason=response.finish_reason or None,
        stop_reason=getattr(response, stop_field) if stop_field else None,
        usage=usage,
        prompt_token_ids=list(response.prompt_token_ids) or None,
        prompt_logprobs=[_decode_logprobs(entry) or None for entry in response.prompt_logprobs] or None,
        num_accepted_draft_tokens=response.num_accepted_draft_tokens,
    )


def decode_expert_load(load: pb.ExpertLoad) -> dict[int, list[int]]:
    return {layer.layer: list(layer.tokens) for layer in load.layers}


def decode_status(status: pb.Status) -> dict[str, Any]:
    """Returns the status as plain dicts. Protobuf's own JSON would turn 64-bit numbers into strings."""

    def plain(message: Any) -> dict[str, Any]:
        return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}

    fields = plain(status)
    fields["replicas"] = [plain(replica) for replica in status.replicas]
    fields["workers"] = [plain(worker) for worker in status.workers]
    return fields


def _encode_logprobs(entry: TokenLogprobs | None) -> pb.TokenLogprobs:
    tokens = [
        pb.Logprob(token_id=token_id, logprob=value.logprob, rank=value.rank, decoded_token=value.decoded_token)
        for token_id, value in (entry or {}).items()
    ]
    return pb.TokenLogprobs(tokens=tokens)


def _decode_logprobs(entry: pb.TokenLogprobs) -> TokenLogprobs:
    logprobs = {}
    for token in entry.tokens:
        decoded_token = token.decoded_token if token.HasField("decoded_token") else None
        logprobs[token.token_id] = Logprob(logprob=token.logprob, rank=token.rank, decoded_token=decoded_token)
    return logprobs
