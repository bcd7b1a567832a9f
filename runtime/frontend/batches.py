"""Checks a call's prompts, so that a bad one is found soon, and its error says which it is."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from hocket.runtime.errors import HocketError, RequestError
from hocket.runtime.frontend.input_processor import Prompt

_USUAL_CHARACTERS_PER_TOKEN = 4


def checking_order(prompts: Sequence[Prompt], max_model_len: int) -> list[int]:
    """Returns the prompts' indices. Texts that are likely too long come first, so that they are refused soon."""

    def likely_fits(index: int) -> bool:
        prompt = prompts[index]
        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        return not isinstance(text, str) or len(text) <= _USUAL_CHARACTERS_PER_TOKEN * max_model_len

    return sorted(range(len(prompts)), key=likely_fits)


def name_prompt(error: HocketError, index: int, num_prompts: int) -> None:
    """Adds the prompt's index to the end of an error's message. Clients recognize an error by its start."""
    if num_prompts > 1:
        error.args = (f"{error} This concerns the prompt at index {index}.",)


@contextlib.contextmanager
def naming_prompt(index: int, num_prompts: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        name_prompt(error, index, num_prompts)
        raise
