"""Between protobuf messages and hocket's own types, for the server and the clients alike."""

import dataclasses
from typing import Any

from google.protobuf import json_format

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.intake import Prompt, prompt_form
from hocket.runtime.frontend.text import plain_messages
from hocket.runtime.outputs import Delta, Logprob, TokenLogprobs, Usage
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.sampling_params import SamplingParams

SERVICE = "hocket.v1.Inference"
MAX_REQUEST_BYTES = 32 * 2**20


def encode_request(prompt: Prompt, params: SamplingParams | None) -> pb.GenerateRequest:
    form, content = prompt_form(prompt)
    if not isinstance(params, SamplingParams | None):
        raise RequestError(f"sampling_params must be SamplingParams, not {type(params).__name__}.")
    fields: dict[str, Any] = {form: content, "sampling": dataclasses.asdict(params) if params else None}
    if form == "messages" and not isinstance(prompt, str):
        fields["messages"] = [{"role": turn["role"], "content": turn["content"]} for turn in plain_messages(content)]
        fields["chat_template_kwargs"] = prompt.get("chat_template_kwargs")
    request = pb.GenerateRequest()
    for name, value in fields.items():
        try:
            request.MergeFrom(pb.GenerateRequest(**{name: value}))
        except (TypeError, ValueError) as error:
            raise RequestError(f"{name} cannot be sent: {error}.") from None
    return request


def decode_request(request: pb.GenerateRequest) -> tuple[Prompt, dict[str, Any]]:
    """The prompt, and those sampling settings that are set."""
    prompt = {
        "prompt": request.prompt or None,
        "prompt_token_ids": request.prompt_token_ids or None,
        "messages": [{"role": turn.role, "content": turn.content} for turn in request.messages] or None,
    }
    try:
        variables = json_format.MessageToDict(request.chat_template_kwargs)
    except (ValueError, json_format.Error) as error:
        raise RequestError(f"chat_template_kwargs is invalid: {error}.") from None
    given = {field.name: value for field, value in request.sampling.ListFields()}
    containers = {"stop": list, "stop_token_ids": list, "logit_bias": dict}
    given |= {name: kind(given[name]) for name, kind in containers.items() if name in given}
    return {**prompt, "chat_template_kwargs": variables}, {"max_tokens": None, **given}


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
    usage, stopped_by = response.usage, response.WhichOneof("stop_reason")
    return Delta(
        index=response.index,
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=[_decode_logprobs(entry) for entry in response.logprobs] or None,
        finish_reason=response.finish_reason or None,
        stop_reason=getattr(response, stopped_by) if stopped_by else None,
        usage=Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
        if response.finish_reason
        else None,
        prompt_token_ids=list(response.prompt_token_ids) or None,
        prompt_logprobs=[_decode_logprobs(entry) or None for entry in response.prompt_logprobs] or None,
    )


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
