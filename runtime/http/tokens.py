"""/tokenize and /detokenize."""

from fastapi import Response

from hocket.runtime.errors import RequestError
from hocket.runtime.frontend.intake import prompt_form
from hocket.runtime.frontend.service import Service
from hocket.runtime.frontend.text import Text
from hocket.runtime.http.bodies import DetokenizeBody, TokenizeBody
from hocket.runtime.http.responses import json_response


def tokenize(service: Service, body: TokenizeBody) -> Response:
    text, (form, content) = _text(service), prompt_form({"prompt": body.prompt, "messages": body.messages})
    prompt = content if form == "prompt" else text.render(content, body.template_kwargs())
    special = form == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    tokens = text.encode(prompt, service.max_model_len, special)
    names = list(map(text.backend.id_to_token, tokens)) if body.return_token_strs else None
    return json_response(
        {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens, "token_strs": names}
    )


def detokenize(service: Service, body: DetokenizeBody) -> Response:
    vocabulary = service.frontend.checkpoint.shape.vocabulary
    if len(body.tokens) > service.max_model_len or max(body.tokens, default=0) >= vocabulary:
        raise RequestError(f"tokens takes up to {service.max_model_len} ids from 0 to {vocabulary - 1}.")
    return json_response({"prompt": _text(service).decode(body.tokens)})


def _text(service: Service) -> Text:
    if not service.frontend.text:
        raise RequestError("This route needs the tokenizer, which was skipped.")
    return service.frontend.text
