"""vLLM's names for the dicts that hold a prompt. Calling one makes a plain dict."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # The model does not read this text. It only comes back in the result.
    cache_salt: NotRequired[str]
