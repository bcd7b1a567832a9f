"""Checks a user's request against the model and turns it into token ids. Whatever passes here, the engine can run."""

import hashlib
import operator
import random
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

# A prompt is text, or a mapping with one of the keys in _FORMS. Beside "messages" it may have "chat_template_kwargs",
# and beside any of them "cache_salt".
Prompt = str | Mapping[str, Any]
_FORMS = ("prompt", "prompt_token_ids", "messages")

GREEDY_BELOW = 1e-3  # A lower temperature counts as 0.
# These limit products of sizes that are each fine alone, and together would stall every other request.
MAX_COPIED_IDS = 2**23
MAX_PROMPT_LOGPROBS = 2**21
# A prompt is tokenized whole before it is truncated. It may fill this many contexts, or else have this many tokens.
MAX_CONTEXTS_TO_TRUNCATE = 8
MAX_TOKENS_TO_TRUNCATE = 2**17


@dataclass(frozen=True, kw_only=True)
class TokenizedRequest:
    """A prompt to generate from, or a bundle of texts to pool, that has passed all checks."""

    token_ids: list[int]
    params: SamplingParams
    copied_ids: int  # how many token ids the controller holds for all choices together
    text: str | None = None  # the prompt's text, or a chat as its template rendered it
    extra_keys: tuple[ExtraKey, ...] = ()  # Only requests with the same keys, such as a salt, share pages.

    # To generate.
    max_tokens: int = 0
    choices: list[Sampling] = field(default_factory=list)
    grammar: Grammar | None = None
    framing: Framing = field(default_factory=Framing)
    decoder_start_ids: tuple[int, ...] = ()  # In an encoder-decoder model, the decoder starts from these.
    continues_text: bool = True  # Otherwise the answer is a text of its own, such as a new turn of a chat.

    # To pool.
    texts: list[tuple[int, int]] = field(default_factory=list)  # as in `Inputs`


def prompt_form(prompt: Any) -> tuple[str, Any]:
    """Returns which of the three forms a prompt has, and its content."""
    if isinstance(prompt, str):
        return "prompt", prompt
    forms = []
    if isinstance(prompt, Mapping):
        forms = [form for form in _FORMS if prompt.get(form) is not None]
    if len(forms) != 1:
        raise RequestError("Give exactly one of prompt, prompt_token_ids and messages, and not an empty one.")
    return forms[0], prompt[forms[0]]


def checked_ids(name: str, values: Iterable[int], vocab_size: int) -> list[int]:
    """Returns the values as a list of token ids. `name` is what an error calls them."""
    try:
        token_ids = list(map(operator.index, values))
    except TypeError:
        raise RequestError(f"{name} must be a list of integers.") from None
    if not token_ids:
        return token_ids
    for token in (min(token_ids), max(token_ids)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"{name} holds token id {token}, outside the vocabulary (0 to {vocab_size - 1}).")
    return token_ids


class InputProcessor:
    """Safe to use from any thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        max_model_len: int,
        max_num_batched_tokens: int,
        seed: int | None = None,
    ) -> None:
        # Requests without a seed of their own draw one from here.
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        shape = checkpoint.shape
        self._tokenizer = tokenizer
        self._task = shape.task
        self._vocab_size = shape.vocab_size
        self._max_model_len = max_model_len
        self._max_num_batched_tokens = max_num_batched_tokens
        self._has_encoder = shape.has_encoder
        self._decoder_start_ids = shape.kind.decoder_start_ids

        eos_token_ids = set(checkpoint.eos_token_ids)
        if tokenizer and tokenizer.tokenizer.eos_token_id is not None:
            eos_token_ids.add(tokenizer.tokenizer.eos_token_id)
        self._eos_token_ids = frozenset(token for token in eos_token_ids if 0 <= token < self._vocab_size)
        has_drafter = checkpoint.speculation is not None
        self._grammars = Grammars(tokenizer, self._vocab_size, self._eos_token_ids, with_drafts=has_drafter)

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
        """Checks and tokenizes a request to generate, or raises a RequestError.

        `prompt_states` asks for the prompt's hidden states, in place of prompt logprobs. `grammar` is the grammar of an
        earlier request with the same `params`, which saves reading their constraint again.
        """
        if self._task != "generate":
            raise RequestError(f"This model cannot generate. It can only {self._task}.")
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be SamplingParams, not {type(params).__name__}.")
        form, _ = prompt_form(prompt)
        is_chat = form == "messages"
        if is_chat and self._tokenizer and self._tokenizer.harmony:
            params = replace(params, skip_special_tokens=False)  # Only special tokens separate Harmony's channels.

        # A constraint is bare if it leaves no room for reasoning or tool calls. The prompt must then end with the
        # answer's header, which the model would otherwise write itself.
        has_bare_constraint = params.structured_outputs is not None and not asked_framing(prompt)
        # A chat's text comes back with the guards of control_tokens.py, which escape what users wrote.
        if params.truncate_prompt_tokens is None:
            guarded_text, token_ids = self._tokenize(prompt, has_bare_constraint)
        else:
            guarded_text, token_ids = self._tokenize_truncated(prompt, has_bare_constraint, self._num_kept(params))
        if not token_ids:
            raise RequestError("The prompt is empty.")
        room = self._room_for_answer(MESSAGES if is_chat else PROMPT, len(token_ids), params.min_tokens)
        if self._has_encoder:
            self._check_for_encoder(len(token_ids), params)
        ids_per_choice = len(token_ids) + len(params.logit_bias or ()) + len(params.stop_token_ids or ())
        copied_ids = params.n * ids_per_choice
        _check_products(copied_ids, len(token_ids), params)
        if params.stop and not self._tokenizer:
            raise RequestError("stop needs the tokenizer, which was skipped. Use stop_token_ids.")
        checked_ids("logit_bias", params.logit_bias or (), self._vocab_size)
        stop_token_ids = self._stop_token_ids(params)

        framing = Framing()
        if self._tokenizer and (params.structured_outputs or asked_framing(prompt)):
            framing = framing_of(self._tokenizer, prompt, guarded_text or self._tokenizer.decode(token_ids))
        if params.structured_outputs or framing.calls:
            grammar = self._grammars.compile(params.structured_outputs, framing, known=grammar)

        cache_salt = None if isinstance(prompt, str) else prompt.get("cache_salt")
        return TokenizedRequest(
            token_ids=token_ids,
            params=params,
            copied_ids=copied_ids,
            text=unguarded(guarded_text) if guarded_text else None,
            extra_keys=(ExtraKey(first_token=0, digest=page_salt(caller, cache_salt)),),
            max_tokens=min(params.max_tokens or room, room),
            choices=self._choices(params, stop_token_ids, constrained=grammar is not None, prompt_states=prompt_states),
            grammar=grammar,
            framing=framing,
            decoder_start_ids=self._decoder_start_ids,
            continues_text=not self._has_encoder and _continues_text(prompt, params),
        )

    def _num_kept(self, params: SamplingParams) -> int:
        """Returns how many tokens `truncate_prompt_tokens` keeps. With -1, they leave room for the answer."""
        if params.truncate_prompt_tokens and params.truncate_prompt_tokens > 0:
            return params.truncate_prompt_tokens
        answer_len = params.max_tokens or max(1, params.min_tokens)
        num_kept = self._max_model_len - len(self._decoder_start_ids) - answer_len
        if num_kept < 1:
            raise RequestError(
                f"truncate_prompt_tokens of -1 leaves no prompt beside an answer of {answer_len} tokens, in a context "
                f"of {self._max_model_len}. Lower max_tokens."
            )
        return min(num_kept, self._max_num_batched_tokens) if self._has_encoder else num_kept

    def _tokenize_truncated(
        self, prompt: Prompt, has_bare_constraint: bool, num_kept: int
    ) -> tuple[str | None, list[int]]:
        """Keeps the prompt's last tokens. A plain text also keeps the special tokens around it, such as BOS."""
        max_len = max(MAX_CONTEXTS_TO_TRUNCATE * self._max_model_len, MAX_TOKENS_TO_TRUNCATE)
        try:
            text, token_ids = self._tokenize(prompt, has_bare_constraint, max_len)
        except ContextLengthError:
            amount = f"more than {max_len} tokens, which is too many for truncate_prompt_tokens"
            raise too_long(self._max_model_len, PROMPT, amount) from None
        form, _ = prompt_form(prompt)
        if len(token_ids) <= num_kept or form != "prompt" or not self._tokenizer:
            return text, token_ids[-num_kept:]

        placeholder = -1
        frame = self._tokenizer.with_special_tokens([placeholder])
        num_special = len(frame) - 1
        if num_kept <= num_special:
            raise RequestError(f"truncate_prompt_tokens must leave room beside the {num_special} special tokens.")
        end = len(token_ids) - (num_special - frame.index(placeholder))
        kept = token_ids[end - (num_kept - num_special) : end]
        return self._tokenizer.decode(kept), self._tokenizer.with_special_tokens(kept)

    def _tokenize(
        self, prompt: Prompt, has_bare_constraint: bool, max_len: int | None = None
    ) -> tuple[str | None, list[int]]:
        """Returns the prompt's text and its ids. A chat's text is guarded, as chat/control_tokens.py describes.

        A prompt is refused if it is surely longer than `max_len`, which is by default the context's length.
        """
        form, content = prompt_form(prompt)
        if form == "prompt_token_ids":
            num_tokens = operator.length_hint(content)
            if max_len is None or num_tokens > max_len:
                self._room_for_answer(PROMPT, num_tokens)  # This refuses a long list before reading it.
            return None, checked_ids(form, content, self._vocab_size)
        if not self._tokenizer:
            raise RequestError(f"{form} needs the tokenizer, which was skipped. Send prompt_token_ids.")

        max_len = max_len or self._max_model_len
        if form == "messages" and not isinstance(prompt, str):
            template = self._tokenizer.chat_template
            template_kwargs = prompt.get("chat_template_kwargs")
            chat = template.render(content, template_kwargs, max_len, constrained=has_bare_constraint)
            token_ids = template.encode(chat, max_len)
            return chat.guarded, checked_ids("The tokenized prompt", token_ids, self._vocab_size)

        if not isinstance(content, str):
            raise RequestError(f"prompt must be a string, not {type(content).__name__}.")
        if not content:
            return content, []
        token_ids = self._tokenizer.encode(content, max_len, add_special_tokens=True)
        return content, checked_ids("The tokenized prompt", token_ids, self._vocab_size)

    def _room_for_answer(self, subject: str, num_prompt_tokens: int, min_tokens: int = 0) -> int:
        """Returns how many tokens the context has left. `subject` is what an error calls the prompt."""
        room = self._max_model_len - num_prompt_tokens - len(self._decoder_start_ids)
        if room < max(1, min_tokens):
            wanted = "min_tokens" if room > 0 else "an answer"
            amount = f"{num_prompt_tokens} tokens, which leaves no room for {wanted}"
            raise too_long(self._max_model_len, subject, amount)
        return room

    def _check_for_encoder(self, num_prompt_tokens: int, params: SamplingParams) -> None:
        if params.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs is not known, since an encoder reads this model's prompt.")
        if num_prompt_tokens > self._max_num_batched_tokens:  # An encoder cannot read a prompt in chunks.
            raise ContextLengthError(
                f"The prompt is too long. It has {num_prompt_tokens} tokens, and the encoder reads at most "
                f"{self._max_num_batched_tokens} (--max-num-batched-tokens)."
            )

    def _stop_token_ids(self, params: SamplingParams) -> frozenset[int]:
        given = frozenset(checked_ids("stop_token_ids", params.stop_token_ids or (), self._vocab_size))
        return given if params.ignore_eos else given | self._eos_token_ids

    def _choices(
        self, params: SamplingParams, stop_token_ids: frozenset[int], constrained: bool, prompt_states: bool
    ) -> list[Sampling]:
        """Each choice has noise of its own. Only the first asks for results about the prompt."""
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        logit_bias = dict(params.logit_bias or {})
        return [
            Sampling(
                temperature=0.0 if params.temperature < GREEDY_BELOW else params.temperature,
                top_p=params.top_p,
                min_p=params.min_p,
                repetition_penalty=params.repetition_penalty,
                frequency_penalty=params.frequency_penalty,
                presence_penalty=params.presence_penalty,
                top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
                noise_key=_noise_key(seed, index),
                min_tokens=params.min_tokens,
                stop_token_ids=stop_token_ids,
                logit_bias=logit_bias,
                logprobs=params.logprobs,
                prompt_logprobs=params.prompt_logprobs if index == 0 else None,
                constrained=constrained,
                prompt_states=prompt_states and index == 0,
            )
            for index in range(params.n)
        ]


def _check_products(copied_ids: int, num_prompt_tokens: int, params: SamplingParams) -> None:
    if copied_ids > MAX_COPIED_IDS:
        raise RequestError(f"n times the ids in the prompt and the options may be at most {MAX_COPIED_IDS}. Lower n.")
    if num_prompt_tokens * (params.prompt_logprobs or 0) > MAX_PROMPT_LOGPROBS:
        raise RequestError(f"prompt_logprobs times the prompt's tokens may be at most {MAX_PROMPT_LOGPROBS}.")


def _noise_key(seed: int, choice_index: int) -> tuple[int, int]:
    """Two 32-bit integers, from which the sampling kernel derives a choice's random numbers."""
    digest = hashlib.blake2b(f"{seed} {choice_index}".encode(), digest_size=8).digest()
    return struct.unpack("<ii", digest)


def _continues_text(prompt: Prompt, params: SamplingParams) -> bool:
    """SentencePiece's first token brings a space. It belongs to a continuation, but not to a new turn of a chat."""
    form, _ = prompt_form(prompt)
    if isinstance(prompt, str) or form != "messages":
        return True
    constraint = params.structured_outputs
    if constraint and (constraint.regex or constraint.choice):
        return True  # The constraint allows such a space only if it demands one.
    template_kwargs = prompt.get("chat_template_kwargs") or {}
    return bool(template_kwargs.get("continue_final_message"))
