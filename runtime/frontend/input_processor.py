"""Checks a user's request against the model and turns it into token ids. Whatever passes here, the engine can run."""

import hashlib
import operator
import secrets
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hocket.runtime.errors import ContextLengthError, RequestError
from hocket.runtime.frontend.callers import ANYONE, Caller, page_salt
from hocket.runtime.frontend.chat.control_tokens import unguarded
from hocket.runtime.frontend.grammar.framing import Framing, asked_framing, framing_of
from hocket.runtime.frontend.grammar.masks import Grammar, Grammars
from hocket.runtime.frontend.text.prompt_length import MESSAGES, PROMPT, too_long
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.checkpoint import Checkpoint
from hocket.runtime.protocol.inputs import ExtraKey
from hocket.runtime.protocol.worker_messages import Sampling
from hocket.runtime.sampling_params import SamplingParams

# Text, or a mapping with one of "prompt", "prompt_token_ids" and "messages" (then also "chat_template_kwargs").
# A mapping may also have a "cache_salt".
Prompt = str | Mapping[str, Any]
GREEDY_BELOW = 1e-3
# Products of sizes that are each fine alone, and together would stall every other request.
MAX_COPIED_IDS, MAX_PROMPT_LOGPROBS = 2**23, 2**21
_FORMS = ("prompt", "prompt_token_ids", "messages")


@dataclass(frozen=True)
class TokenizedRequest:
    text: str | None
    token_ids: list[int]
    params: SamplingParams
    max_tokens: int
    choices: list[Sampling]
    grammar: Grammar | None
    copied_ids: int
    decoder_start_ids: tuple[int, ...] = ()  # what a decoder starts from, after its encoder has read the prompt
    extra_keys: tuple[ExtraKey, ...] = ()  # Only requests with the same keys, such as a salt, share pages.
    texts: list[tuple[int, int]] = field(default_factory=list)  # Only a bundle to pool has any. See `Inputs`.
    continues_text: bool = True  # Otherwise the answer is a text of its own, such as a new turn of a chat.
    framing: Framing = field(default_factory=Framing)


def prompt_form(prompt: Any) -> tuple[str, Any]:
    """Which of the three forms a prompt has, and its content."""
    if isinstance(prompt, str):
        return "prompt", prompt
    forms = [form for form in _FORMS if prompt.get(form) is not None] if isinstance(prompt, Mapping) else []
    if len(forms) != 1:
        raise RequestError("Give exactly one of prompt, prompt_token_ids and messages, and not an empty one.")
    return forms[0], prompt[forms[0]]


def checked_ids(name: str, values: Iterable[int], vocabulary: int) -> list[int]:
    try:
        token_ids = list(map(operator.index, values))
    except TypeError:
        raise RequestError(f"{name} must be a list of integers.") from None
    for token in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token < vocabulary:
            raise RequestError(f"{name} holds token id {token}, outside the vocabulary (0 to {vocabulary - 1}).")
    return token_ids


def _continues_text(prompt: Prompt, params: SamplingParams) -> bool:
    """SentencePiece's first token brings a space. It belongs to a continuation, but not to a new turn of a chat."""
    if isinstance(prompt, str) or prompt_form(prompt)[0] != "messages":
        return True
    constraint = params.structured_outputs
    if constraint and (constraint.regex or constraint.choice):
        return True  # The constraint allows such a space only if it demands one.
    return bool((prompt.get("chat_template_kwargs") or {}).get("continue_final_message"))


class InputProcessor:
    def __init__(self, checkpoint: Checkpoint, text: Tokenizer | None, max_model_len: int, step_tokens: int) -> None:
        self._task, self._step_tokens = checkpoint.shape.task, step_tokens
        self._opening = (encoder.start_token,) if (encoder := checkpoint.shape.encoder) else ()
        self._text, self._max_model_len, self._vocabulary = text, max_model_len, checkpoint.shape.vocab_size
        eos = checkpoint.eos_token_ids | {text.tokenizer.eos_token_id if text else None}
        self._eos = frozenset(token for token in eos if token is not None and 0 <= token < self._vocabulary)
        self._grammars = Grammars(text, self._vocabulary, self._eos)

    def close(self) -> None:
        self._grammars.close()

    def accept(
        self,
        prompt: Prompt,
        params: SamplingParams,
        prompt_states: bool = False,
        grammar: Grammar | None = None,
        caller: Caller = ANYONE,
    ) -> TokenizedRequest:
        """`prompt_states` is for a request without prompt logprobs. `grammar` is that of `params`, if it is known."""
        if self._task != "generate":
            raise RequestError(f"This model cannot generate. It can only {self._task}.")
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be SamplingParams, not {type(params).__name__}.")
        is_chat = prompt_form(prompt)[0] == "messages"
        if is_chat and self._text and self._text.harmony:
            params = replace(params, skip_special_tokens=False)  # Only they part the channels.
        # A framing's grammar lets the model write its own header.
        guarded, token_ids = self._tokenize(prompt, params.structured_outputs is not None and not asked_framing(prompt))
        if not token_ids:
            raise RequestError("The prompt is empty.")
        room = self._room(MESSAGES if is_chat else PROMPT, len(token_ids), params.min_tokens)
        if self._opening and params.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs is not known, since an encoder reads this model's prompt.")
        if self._opening and len(token_ids) > self._step_tokens:
            raise ContextLengthError(
                f"The prompt is too long. It has {len(token_ids)} tokens, and the encoder reads at most "
                f"{self._step_tokens} (--max-num-batched-tokens)."
            )
        copied = params.n * (len(token_ids) + len(params.logit_bias or ()) + len(params.stop_token_ids or ()))
        if copied > MAX_COPIED_IDS:
            raise RequestError(
                f"n times the ids in the prompt and the options may be at most {MAX_COPIED_IDS}. Lower n."
            )
        if len(token_ids) * (params.prompt_logprobs or 0) > MAX_PROMPT_LOGPROBS:
            raise RequestError(f"prompt_logprobs times the prompt's tokens may be at most {MAX_PROMPT_LOGPROBS}.")
        if params.stop and not self._text:
            raise RequestError("stop needs the tokenizer, which was skipped. Use stop_token_ids.")
        checked_ids("logit_bias", params.logit_bias or (), self._vocabulary)
        stop_ids = frozenset(checked_ids("stop_token_ids", params.stop_token_ids or (), self._vocabulary))
        stop_ids, bias = stop_ids if params.ignore_eos else stop_ids | self._eos, dict(params.logit_bias or {})
        framing = Framing()
        if self._text and (params.structured_outputs or asked_framing(prompt)):
            framing = framing_of(self._text, prompt, guarded or self._text.decode(token_ids))
        if params.structured_outputs or framing.calls:
            grammar = self._grammars.compile(params.structured_outputs, framing, known=grammar)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        choices = [
            Sampling(
                temperature=0.0 if params.temperature < GREEDY_BELOW else params.temperature,
                top_p=params.top_p,
                min_p=params.min_p,
                repetition_penalty=params.repetition_penalty,
                frequency_penalty=params.frequency_penalty,
                presence_penalty=params.presence_penalty,
                top_k=params.top_k if 0 < params.top_k < self._vocabulary else 0,
                noise_key=struct.unpack("<ii", hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()),
                min_tokens=params.min_tokens,
                stop_token_ids=stop_ids,
                logit_bias=bias,
                logprobs=params.logprobs,
                prompt_logprobs=None if choice else params.prompt_logprobs,
                constrained=grammar is not None,
                prompt_states=prompt_states and not choice,
            )
            for choice in range(params.n)
        ]
        max_tokens = min(params.max_tokens or room, room)
        salt = page_salt(caller, None if isinstance(prompt, str) else prompt.get("cache_salt"))
        return TokenizedRequest(
            text=unguarded(guarded) if guarded else None,
            token_ids=token_ids,
            params=params,
            max_tokens=max_tokens,
            choices=choices,
            grammar=grammar,
            copied_ids=copied,
            decoder_start_ids=self._opening,
            extra_keys=(ExtraKey(first_token=0, digest=salt),) if salt else (),
            continues_text=not self._opening and _continues_text(prompt, params),
            framing=framing,
        )

    def _room(self, subject: str, prompt_tokens: int, min_tokens: int = 0) -> int:
        room = self._max_model_len - prompt_tokens - len(self._opening)
        if room < max(1, min_tokens):
            wanted = "min_tokens" if room > 0 else "an answer"
            raise too_long(self._max_model_len, subject, f"{prompt_tokens} tokens, which leaves no room for {wanted}")
        return room

    def _tokenize(self, prompt: Prompt, constrained: bool) -> tuple[str | None, list[int]]:
        """The prompt's text, which for a chat is guarded, and its ids."""
        form, content = prompt_form(prompt)
        if form == "prompt_token_ids":
            self._room(PROMPT, operator.length_hint(content))  # before time goes into the ids
            return None, checked_ids(form, content, self._vocabulary)
        if not self._text:
            raise RequestError(f"{form} needs the tokenizer, which was skipped. Send prompt_token_ids.")
        if form == "messages" and not isinstance(prompt, str):
            template = self._text.chat_template
            chat = template.render(content, prompt.get("chat_template_kwargs"), self._max_model_len, constrained)
            token_ids = template.encode(chat, self._max_model_len)
            return chat.guarded, checked_ids("The tokenized prompt", token_ids, self._vocabulary)
        if not isinstance(content, str):
            raise RequestError(f"prompt must be a string, not {type(content).__name__}.")
        token_ids = self._text.encode(content, self._max_model_len, add_special_tokens=True) if content else []
        return content, checked_ids("The tokenized prompt", token_ids, self._vocabulary)
