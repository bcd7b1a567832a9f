"""The requests that `hocket bench serve` sends: random ones, a workload of `hocket bench offline`, or a file's."""

import argparse
import json
import logging
import random
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from hocket.launch.bench.engine.offline import WORKLOADS, warm_up_tokens
from hocket.launch.bench.ranges import COUNT, SHARE, SIZE
from hocket.launch.bench.serving.exchange import Request
from hocket.launch.cli.flags import flag_of
from hocket.runtime.errors import ConfigError, RequestError
from hocket.runtime.frontend.input_processor import prompt_form

# For each --dataset-name, its flags: type, default and help.
_FLAGS: dict[str, dict[str, tuple[Callable[[str], Any], Any, str]]] = {
    "random": {
        "random_input_len": (COUNT, 1024, "tokens of a prompt"),
        "random_output_len": (COUNT, 128, "tokens of an answer"),
        "random_range_ratio": (SHARE, 0.0, "both vary evenly by this share, up and down"),
        "random_prefix_len": (SIZE, 0, "further tokens that all prompts start with"),
    },
    "prefix_repetition": {
        "prefix_repetition_num_prefixes": (COUNT, 10, "how many prefixes the prompts share"),
        "prefix_repetition_prefix_len": (COUNT, 256, "tokens of a prefix"),
        "prefix_repetition_suffix_len": (SIZE, 256, "tokens that follow it"),
        "prefix_repetition_output_len": (COUNT, 128, "tokens of an answer"),
    },
    "custom": {
        "dataset_path": (str, None, "JSONL: each line has prompt, messages or prompt_token_ids"),
        "custom_output_len": (COUNT, 256, "most tokens of an answer, for lines without output_tokens"),
    },
    "mixed": {},
}
_USUAL_COUNT = 200
# A conversation cannot be given as ids. Each of these is one token in the common vocabularies.
_WORDS = "the of and to in is that it for on with as was at by from this have not are but all one time".split()  # noqa: SIM905


class _Line(msgspec.Struct):
    prompt: str | None = None
    prompt_token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]] | None = None
    messages: list[dict[str, Any]] | None = None
    output_tokens: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    add = group.add_argument
    add("--dataset-name", choices=list(_FLAGS), help="by default the one whose flags are given, or random")
    add("--num-prompts", type=COUNT, metavar="N", help=f"at each load (default: {_USUAL_COUNT}, or all of a file)")
    add("--seed", type=int, metavar="N", help="by default, runs have the same lengths and arrivals, and new tokens")
    add("--vocab-size", type=COUNT, default=1000, metavar="N", help="random ids are below this (default: 1000)")
    for flags in _FLAGS.values():
        for name, (kind, default, summary) in flags.items():
            usual = "" if default is None else f" (default: {default})"
            add(flag_of(name), type=kind, metavar={SHARE: "X", str: "FILE"}.get(kind, "N"), help=summary + usual)


class Dataset:
    """Requests for each of a sweep's `loads`. No two loads share a prompt or a random prefix."""

    def __init__(self, arguments: argparse.Namespace, loads: int, chat: bool) -> None:
        given = {flag: name for name, flags in _FLAGS.items() for flag in flags if getattr(arguments, flag) is not None}
        self.name: str = arguments.dataset_name or next(iter(given.values()), "random")
        for flag, name in given.items():
            if name != self.name:
                raise ConfigError(f"{flag_of(flag)} is for --dataset-name {name}, not {self.name}. Drop one of them.")
        self.settings = {flag: default for flag, (_, default, _) in _FLAGS[self.name].items()}
        self.settings |= {flag: getattr(arguments, flag) for flag in given}
        self._loads, self._chat, self._vocabulary = loads, chat, arguments.vocab_size
        self._seed, self._tokens = arguments.seed or 0, random.Random(arguments.seed)
        self._count: int = arguments.num_prompts or _USUAL_COUNT
        self._lines: list[Request] = []
        if self.name == "mixed":
            self._count = len(WORKLOADS["mixed"])
            if arguments.num_prompts not in (None, self._count):
                raise ConfigError(f"The mixed workload always has {self._count} requests. Drop --num-prompts.")
        elif self.name == "custom":
            if not arguments.dataset_path:
                raise ConfigError("--dataset-name custom needs --dataset-path FILE.")
            self._lines = _read(Path(arguments.dataset_path), self.settings["custom_output_len"], chat)
            self._count = arguments.num_prompts or max(1, len(self._lines) // loads)
            if self._count * loads > len(self._lines):
                warning = "%d requests from %d lines: prompts repeat, so a prefix cache will flatter the server."
                logging.getLogger("hocket").warning(warning, self._count * loads, len(self._lines))
        self.settings |= {"dataset_name": self.name, "num_prompts": self._count}

    def requests(self, load: int) -> list[Request]:
        if lines := self._lines:  # dealt like cards, so that the loads are alike even if the file is sorted
            return [lines[(n * self._loads + load) % len(lines)] for n in range(self._count)]
        return self._random(self._count)

    def warm_up(self, count: int) -> list[Request]:
        """Like the measured requests, with nothing of their prompts. `mixed` warms up whole, as it does offline."""
        if self._lines:
            form, _ = prompt_form(self._lines[0].prompt)
            return [Request(self._prompt(self._draw(32), form), 8) for _ in range(count)]
        return [Request(request.prompt, warm_up_tokens(request.max_tokens)) for request in self._random(count)]

    def _random(self, count: int) -> list[Request]:
        lengths, prefixes, prefix_length = random.Random(self._seed), 1, 0
        if self.name == "random":
            own, answer, ratio, prefix_length = (self.settings[flag] for flag in _FLAGS["random"])

            def near(n: int) -> int:
                return max(1, round(n * lengths.uniform(1 - ratio, 1 + ratio)))

            sizes = [(near(own), near(answer)) for _ in range(count)]
        elif self.name == "prefix_repetition":
            prefixes, prefix_length, own, answer = (self.settings[flag] for flag in _FLAGS["prefix_repetition"])
            sizes = count * [(own, answer)]
        else:
            sizes = WORKLOADS["mixed"]
        shared = [self._draw(prefix_length) for _ in range(min(prefixes, count))]
        starts = [shared[n % prefixes] for n in range(len(sizes))]
        lengths.shuffle(starts)  # or a round-robin router would keep prefixes together by luck
        form = "messages" if self._chat else "prompt_token_ids"
        return [
            Request(self._prompt(start + self._draw(own), form), answer)
            for start, (own, answer) in zip(starts, sizes, strict=True)
        ]

    def _draw(self, count: int) -> list[int]:
        return self._tokens.choices(range(self._vocabulary), k=count)

    def _prompt(self, ids: list[int], form: str) -> dict[str, Any]:
        if form == "prompt_token_ids":
            return {form: ids}
        return _text(" ".join(_WORDS[token % len(_WORDS)] for token in ids), form == "messages")


def _text(text: str, chat: bool) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}


def _read(path: Path, answer: int, chat: bool) -> list[Request]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Choose another --dataset-path.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.") from None
    requests = []
    for number, row in enumerate(text.split("\n"), 1):  # `splitlines` would also cut at U+2028 within a string
        if not row.strip():
            continue
        try:
            line = msgspec.json.decode(row, type=_Line)
            form, content = prompt_form({name: value or None for name, value in msgspec.structs.asdict(line).items()})
        except msgspec.DecodeError as error:
            raise ConfigError(f"{path}, line {number}: {error}. Each line must be one request's object.") from None
        except RequestError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        prompt = _text(content, chat) if form == "prompt" else {form: content}
        requests.append(Request(prompt, line.output_tokens or answer))
    if not requests:
        raise ConfigError(f"{path} has no requests. Choose another --dataset-path.")
    return requests
