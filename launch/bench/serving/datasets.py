"""The requests that `hocket bench serve` sends: random ones, conversations, an offline workload, or a file's."""

import argparse
import json
import logging
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from hocket.launch.bench.engine.offline import WORKLOADS, warm_up_tokens
from hocket.launch.bench.ranges import COUNT, FRACTION, SIZE
from hocket.launch.bench.serving.exchange import Request
from hocket.launch.cli.flags import flag_of
from hocket.runtime.errors import ConfigError, RequestError
from hocket.runtime.frontend.input_processor import prompt_form

log = logging.getLogger("hocket")


class _Flag(NamedTuple):
    parse: Callable[[str], Any]
    default: Any
    help: str


_FLAGS_OF_DATASET: dict[str, dict[str, _Flag]] = {
    "random": {
        "random_input_len": _Flag(COUNT, 1024, "tokens of a prompt"),
        "random_output_len": _Flag(COUNT, 128, "tokens of an output"),
        "random_range_ratio": _Flag(FRACTION, 0.0, "both lengths vary uniformly by this fraction, up and down"),
        "random_prefix_len": _Flag(SIZE, 0, "further tokens that all prompts start with"),
    },
    "prefix_repetition": {
        "prefix_repetition_num_prefixes": _Flag(COUNT, 10, "how many prefixes the prompts share"),
        "prefix_repetition_prefix_len": _Flag(COUNT, 256, "tokens of a prefix"),
        "prefix_repetition_suffix_len": _Flag(SIZE, 256, "tokens that follow the prefix"),
        "prefix_repetition_output_len": _Flag(COUNT, 128, "tokens of an output"),
    },
    "multi_turn": {
        "multi_turn_num_turns": _Flag(COUNT, 5, "requests of a conversation"),
        "multi_turn_system_len": _Flag(SIZE, 6000, "tokens of the system prompt that all conversations share"),
        "multi_turn_input_len": _Flag(COUNT, 700, "tokens that a turn adds after the last answer"),
        "multi_turn_range_ratio": _Flag(FRACTION, 0.4, "the added tokens vary uniformly by this fraction, up and down"),
        "multi_turn_output_len": _Flag(COUNT, 80, "tokens of an answer"),
    },
    "custom": {
        "dataset_path": _Flag(str, None, "JSONL: each line has prompt, messages or prompt_token_ids"),
        "custom_output_len": _Flag(COUNT, 256, "maximum tokens of an output, for lines without output_tokens"),
    },
    "mixed": {},
}
_DEFAULT_NUM_PROMPTS = 200
_DEFAULT_NUM_CONVERSATIONS = 16
# A chat cannot be given as token ids. Each of these words is one token in the common vocabularies.
_WORDS = "the of and to in is that it for on with as was at by from this have not are but all one time".split()  # noqa: SIM905


class _Line(msgspec.Struct):
    """One line of the file that --dataset-path names."""

    prompt: str | None = None
    prompt_token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]] | None = None
    messages: list[dict[str, Any]] | None = None
    output_tokens: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    add = group.add_argument
    add("--dataset-name", choices=list(_FLAGS_OF_DATASET), help="by default the one whose flags are given, or random")
    defaults = f"{_DEFAULT_NUM_PROMPTS}, all of a file, or {_DEFAULT_NUM_CONVERSATIONS} conversations"
    add("--num-prompts", type=COUNT, metavar="N", help=f"at each load (default: {defaults})")
    add("--seed", type=int, metavar="N", help="by default, runs have the same lengths and arrivals, and new tokens")
    add("--vocab-size", type=COUNT, default=1000, metavar="N", help="random ids are below this (default: 1000)")
    # argparse is not told these defaults, so that `Dataset` can see which flags were given.
    for flags in _FLAGS_OF_DATASET.values():
        for name, flag in flags.items():
            help_text = flag.help if flag.default is None else f"{flag.help} (default: {flag.default})"
            metavar = {FRACTION: "X", str: "FILE"}.get(flag.parse, "N")
            add(flag_of(name), type=flag.parse, metavar=metavar, help=help_text)


def _choose_dataset(arguments: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """Returns the dataset's name, and the values of its flags. Without --dataset-name, the given flags choose it."""
    dataset_of_given_flag = {}
    for dataset, flags in _FLAGS_OF_DATASET.items():
        for name in flags:
            if getattr(arguments, name) is not None:
                dataset_of_given_flag[name] = dataset

    chosen = arguments.dataset_name or next(iter(dataset_of_given_flag.values()), "random")
    settings = {name: flag.default for name, flag in _FLAGS_OF_DATASET[chosen].items()}
    for name, dataset in dataset_of_given_flag.items():
        if dataset != chosen:
            raise ConfigError(f"{flag_of(name)} is for --dataset-name {dataset}, not {chosen}. Drop one of them.")
        settings[name] = getattr(arguments, name)
    return chosen, settings


class Dataset:
    """Makes the requests for each load of a sweep. No two loads share a prompt or a random prefix."""

    def __init__(self, arguments: argparse.Namespace, num_loads: int, chat: bool) -> None:
        self.name, self.settings = _choose_dataset(arguments)
        self._num_loads = num_loads
        self._chat = chat
        self._vocab_size = arguments.vocab_size
        # Without --seed, every run has the same lengths but new tokens, which no prefix cache has seen.
        self._length_seed = arguments.seed or 0
        self._token_rng = random.Random(arguments.seed)
        self._num_prompts: int = arguments.num_prompts or _DEFAULT_NUM_PROMPTS
        self._file_requests: list[Request] = []

        if self.name == "mixed":
            self._num_prompts = len(WORKLOADS["mixed"])
            if arguments.num_prompts not in (None, self._num_prompts):
                raise ConfigError(f"The mixed workload always has {self._num_prompts} requests. Drop --num-prompts.")
        elif self.name == "multi_turn":
            self._num_prompts = arguments.num_prompts or _DEFAULT_NUM_CONVERSATIONS
        elif self.name == "custom":
            if not arguments.dataset_path:
                raise ConfigError("--dataset-name custom needs --dataset-path FILE.")
            self._file_requests = _read_file(Path(arguments.dataset_path), self.settings["custom_output_len"], chat)
            num_lines = len(self._file_requests)
            self._num_prompts = arguments.num_prompts or max(1, num_lines // num_loads)
            num_requests = self._num_prompts * num_loads
            if num_requests > num_lines:
                warning = "%d requests from %d lines: prompts repeat, so a prefix cache will flatter the server."
                log.warning(warning, num_requests, num_lines)
        self.settings |= {"dataset_name": self.name, "num_prompts": self._num_prompts}

    def requests(self, load: int) -> list[Request]:
        lines = self._file_requests
        if not lines:
            return self._random_requests(self._num_prompts)
        # Lines go to the loads in turn, so that the loads are alike even if the file is sorted.
        return [lines[(index * self._num_loads + load) % len(lines)] for index in range(self._num_prompts)]

    def warm_up(self, count: int) -> list[Request]:
        """Returns requests like the measured ones, with other prompts. `mixed` warms up whole, as it does offline."""
        if self._file_requests:
            form, _ = prompt_form(self._file_requests[0].prompt)
            return [Request(prompt=_prompt_from_ids(self._random_ids(32), form), max_tokens=8) for _ in range(count)]
        requests = self._random_requests(count)
        return [_with_short_answers(request) for request in requests]

    def _random_requests(self, count: int) -> list[Request]:
        if self.name == "multi_turn":
            return self._conversations(count)
        settings = self.settings
        rng = random.Random(self._length_seed)

        def vary(length: int) -> int:
            return _vary(length, settings["random_range_ratio"], rng)

        # `lengths` has each request's prompt length after its prefix, and its output length.
        if self.name == "random":
            num_prefixes = 1
            prefix_len = settings["random_prefix_len"]
            lengths = [(vary(settings["random_input_len"]), vary(settings["random_output_len"])) for _ in range(count)]
        elif self.name == "prefix_repetition":
            num_prefixes = settings["prefix_repetition_num_prefixes"]
            prefix_len = settings["prefix_repetition_prefix_len"]
            lengths = count * [(settings["prefix_repetition_suffix_len"], settings["prefix_repetition_output_len"])]
        else:
            num_prefixes = 1
            prefix_len = 0
            lengths = WORKLOADS["mixed"]

        prefixes = [self._random_ids(prefix_len) for _ in range(min(num_prefixes, count))]
        prefix_of_request = [prefixes[index % num_prefixes] for index in range(len(lengths))]
        rng.shuffle(prefix_of_request)  # Otherwise a round-robin router could keep prefixes together by luck.

        form = "messages" if self._chat else "prompt_token_ids"
        requests = []
        for prefix, (suffix_len, output_len) in zip(prefix_of_request, lengths, strict=True):
            token_ids = prefix + self._random_ids(suffix_len)
            requests.append(Request(prompt=_prompt_from_ids(token_ids, form), max_tokens=output_len))
        return requests

    def _conversations(self, count: int) -> list[Request]:
        """Returns the first request of each conversation, which holds the later turns."""
        settings = self.settings
        rng = random.Random(self._length_seed)
        form = "messages" if self._chat else "prompt_token_ids"

        def new_turn() -> Request:
            input_len = _vary(settings["multi_turn_input_len"], settings["multi_turn_range_ratio"], rng)
            prompt = _prompt_from_ids(self._random_ids(input_len), form)
            return Request(prompt=prompt, max_tokens=settings["multi_turn_output_len"])

        system_ids = self._random_ids(settings["multi_turn_system_len"])
        system: Sequence[Any] = system_ids
        if self._chat and system_ids:
            system = [{"role": "system", "content": _words(system_ids)}]

        conversations = []
        for _ in range(count):
            first, *later_turns = [new_turn() for _ in range(settings["multi_turn_num_turns"])]
            prompt = {form: [*system, *first.prompt[form]]}
            conversations.append(Request(prompt=prompt, max_tokens=first.max_tokens, later_turns=tuple(later_turns)))
        return conversations

    def _random_ids(self, count: int) -> list[int]:
        return self._token_rng.choices(range(self._vocab_size), k=count)


def _vary(length: int, ratio: float, rng: random.Random) -> int:
    return max(1, round(length * rng.uniform(1 - ratio, 1 + ratio)))


def _with_short_answers(request: Request) -> Request:
    later_turns = tuple(_with_short_answers(turn) for turn in request.later_turns)
    return Request(prompt=request.prompt, max_tokens=warm_up_tokens(request.max_tokens), later_turns=later_turns)


def _words(token_ids: list[int]) -> str:
    return " ".join(_WORDS[token_id % len(_WORDS)] for token_id in token_ids)


def _prompt_from_ids(token_ids: list[int], form: str) -> dict[str, Any]:
    if form == "prompt_token_ids":
        return {form: token_ids}
    return _prompt_from_text(_words(token_ids), chat=form == "messages")


def _prompt_from_text(text: str, chat: bool) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}


def _read_file(path: Path, default_output_len: int, chat: bool) -> list[Request]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Choose another --dataset-path.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.") from None
    requests = []
    # `splitlines` would also cut at U+2028 within a string.
    for number, row in enumerate(text.split("\n"), start=1):
        if not row.strip():
            continue
        try:
            line = msgspec.json.decode(row, type=_Line)
            # An empty prompt counts as a missing one.
            fields = {name: value or None for name, value in msgspec.structs.asdict(line).items()}
            form, content = prompt_form(fields)
        except msgspec.DecodeError as error:
            raise ConfigError(f"{path}, line {number}: {error}. Each line must be one request's object.") from None
        except RequestError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        prompt = _prompt_from_text(content, chat) if form == "prompt" else {form: content}
        requests.append(Request(prompt=prompt, max_tokens=line.output_tokens or default_output_len))
    if not requests:
        raise ConfigError(f"{path} has no requests. Choose another --dataset-path.")
    return requests
