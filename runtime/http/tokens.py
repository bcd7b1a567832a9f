"""The routes /tokenize and /detokenize."""

from starlette.responses import Response

from hocket.runtime.errors import ContextLengthError, RequestError
from hocket.runtime.frontend.input_processor import prompt_form
from hocket.runtime.frontend.text.prompt_length import CHARACTERS_PER_TOKEN
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.http.bodies import DetokenizeBody, TokenizeBody
from hocket.runtime.http.responses import json_response
from hocket.runtime.service.service import Service

# Clients count a prompt's tokens to learn how much to cut, so the route takes more than the context does.
_TOKENS_ALWAYS_COUNTED = 2**17


def tokenize(service: Service, body: TokenizeBody) -> Response:
    tokens = counted_token_ids(service, body)
    names = list(map(_tokenizer(service).backend.id_to_token, tokens)) if body.return_token_strs else None
    return json_response(
        {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens, "token_strs": names}
    )


def counted_token_ids(service: Service, body: TokenizeBody) -> list[int]:
    tokenizer = _tokenizer(service)
    context = service.max_model_len
    max_tokens = max(2 * context, min(CHARACTERS_PER_TOKEN * context, _TOKENS_ALWAYS_COUNTED))
    try:
        return _token_ids(tokenizer, body, max_tokens)
    except ContextLengthError:
        raise ContextLengthError(
            f"The prompt is too long. This model's maximum context length is {context} tokens (max_model_len), "
            f"and this route counts up to {max_tokens}."
        ) from None


def _token_ids(tokenizer: Tokenizer, body: TokenizeBody, max_tokens: int) -> list[int]:
    form, content = prompt_form({"prompt": body.prompt, "messages": body.messages})
    if form == "prompt":
        return tokenizer.encode(content, max_tokens, body.add_special_tokens is not False)
    chat = tokenizer.chat_template.render(content, body.template_kwargs(tokenizer.chat_template), max_tokens)
    token_ids = tokenizer.chat_template.encode(chat, max_tokens)
    return tokenizer.with_special_tokens(token_ids) if body.add_special_tokens else token_ids


def detokenize(service: Service, body: DetokenizeBody) -> Response:
    vocab_size = service.frontend.checkpoint.shape.vocab_size
    if len(body.tokens) > service.max_model_len or max(body.tokens, default=0) >= vocab_size:
        raise RequestError(f"tokens takes up to {service.max_model_len} ids from 0 to {vocab_size - 1}.")
    return json_response({"prompt": _tokenizer(service).decode(body.tokens)})


def _tokenizer(service: Service) -> Tokenizer:
    if not service.frontend.tokenizer:
        raise RequestError("This route needs the tokenizer, which was skipped.")
    return service.frontend.tokenizer
