"""Resolves a config's patterns against a model's modules, once, so that no pattern runs after start."""

import fnmatch
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import regex

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.mixers import whole_mixer
from hocket.runtime.model.quantization.resolved import Quantization
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.tensor_names import nested_names

HEAD, EMBEDDING = "lm_head", "model.embed_tokens"
PROJECTIONS, ROUTERS = "<projections>", "<routers>"  # patterns for kinds of module, whatever a family calls them
DELICATE = "<delicate>"  # projections that only a checkpoint's own tool quantizes
EVERYTHING = (PROJECTIONS, DELICATE, ROUTERS, HEAD, EMBEDDING)
SECONDS = 10.0  # of processor time, for all patterns on all modules
_LONGEST_GLOB, _MOST_STATES, _MOST_MODULES = 512, 300_000, 500_000
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_KINDS = {
    "int4": "4 bits",
    "int8": "8 bits",
    "fp8": "FP8",
    "fp8+4": "FP8 with a 4-bit correction",
    "nf4": "NF4",
    "fp4": "FP4",
}

Rule = tuple[str, Scheme | None]


class Rules(NamedTuple):
    """What a config says. The first rule whose pattern matches a module gives its scheme."""

    tool: str
    rules: Sequence[Rule]
    skipped: Sequence[str] = ()


def everywhere(scheme: Scheme | None) -> list[Rule]:
    return [(pattern, scheme) for pattern in EVERYTHING]


class Patterns:
    """Each is a regex after `re:`, a glob, or whole words of a path: a short name, a layer, or all of it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        expressions = []
        for pattern in _unfused(patterns):
            if pattern.startswith(("re:", ".*")) or any(mark in pattern for mark in "\\^$(|"):
                expressions.append(pattern.removeprefix("re:"))
            elif any(mark in pattern for mark in "*?["):
                if len(pattern) > _LONGEST_GLOB:
                    raise ConfigError(f"The quantization config's patterns are too large, from {pattern[:80]!r} on.")
                expressions.append(fnmatch.translate(pattern))
            else:
                self._names.add(pattern.removesuffix(".weight").strip("."))
        self._last_words = {name.rpartition(".")[2] for name in self._names}
        self._expression = _compile(expressions) if expressions else None

    def match(self, module: str, kind: str, deadline: float) -> bool:
        if kind in self._names:
            return True
        words = module.split(".")
        for end, word in enumerate(words, 1):
            if word in self._last_words and any(".".join(words[start:end]) in self._names for start in range(end)):
                return True
        return bool(self._expression and self._expression.match(module, timeout=_left(deadline)))


def _unfused(patterns: Iterable[str]) -> Iterator[str]:
    """Lists made for vLLM name its fused layers."""
    for pattern in patterns:
        yield pattern
        for fused, parts in _FUSED.items():
            if fused in pattern:
                yield from (pattern.replace(fused, part) for part in parts)


def _left(deadline: float) -> float:
    if (left := deadline - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _compile(expressions: list[str]) -> "regex.Pattern[str]":
    """Counted repeats are unrolled as they compile, where no timeout applies."""
    states = 0
    for text in expressions:
        counts = regex.findall(r"\{\s*(\d{1,9})", text)[:64]
        states += len(text) * math.prod(max(int(count), 1) for count in counts)
        if states > _MOST_STATES:
            raise ConfigError(f"The quantization config's patterns are too large, from {text[:80]!r} on.")
    try:  # After "(?|", each counts its own groups.
        return regex.compile("(?|" + "|".join(f"(?:{text})" for text in expressions) + ")")
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ConfigError(f"The quantization config holds an invalid regular expression: {error}.") from None


def _modules(shape: ModelShape) -> Iterator[tuple[str, str]]:
    """Each matrix and its kind, in every spelling that the family has."""
    yield from ((EMBEDDING, EMBEDDING), (HEAD, HEAD))
    dense, sparse = {f"mlp.{name}_proj": PROJECTIONS for name in ("gate", "up", "down")}, {}
    if experts := shape.experts:
        if len(experts.layers) * experts.count * 3 > _MOST_MODULES:
            raise ConfigError(f"A quantized model may have at most {_MOST_MODULES} matrices.")
        for names in experts.spellings:
            sparse[names.router] = ROUTERS
            for name in filter(None, (names.gate, names.up, names.down)):
                sparse.update({name.format(expert): PROJECTIONS for expert in range(experts.count)})
        if shared := experts.shared:
            sparse |= {name.replace("mlp", f"mlp.{shared.name}"): PROJECTIONS for name in dense}
            sparse |= {f"mlp.{shared.name}_gate": ROUTERS} if shared.gated else {}
    for layer in range(shape.layers):
        matrices = whole_mixer(shape, layer in shape.recurrent_layers).matrices
        mixing = ((matrix.name, DELICATE if matrix.delicate else PROJECTIONS) for matrix in matrices)
        for name, kind in (*mixing, *(sparse if experts and layer in experts.layers else dense).items()):
            yield f"model.layers.{layer}.{name.removesuffix('.weight')}", kind


def resolve(said: Rules, shape: ModelShape) -> Quantization:
    deadline = time.thread_time() + SECONDS
    holders: dict[Scheme | None, set[str]] = defaultdict(set)
    skips, skipped = Patterns(said.skipped), set()
    try:
        rules = []
        for scheme, run in groupby(said.rules, lambda rule: rule[1]):
            rules.append((Patterns(pattern for pattern, _ in run), scheme))
            _left(deadline)
        for module, kind in _modules(shape):
            _left(deadline)
            names = [module, *nested_names(module)] if shape.nested else [module]
            found = (scheme for rule, scheme in rules for name in names if rule.match(name, kind, deadline))
            holders[next(found, None)].add(module)
            if any(skips.match(name, kind, deadline) for name in names):
                skipped.add(module)
    except TimeoutError:
        raise ConfigError(f"The quantization config's patterns take over {SECONDS:g} seconds to match.") from None
    ranked = sorted(holders, key=lambda scheme: -len(holders[scheme]))
    kinds = dict.fromkeys(_describe(scheme) for scheme in ranked if scheme and holders[scheme] - skipped)
    unusual = tuple((scheme, frozenset(holders[scheme])) for scheme in ranked[1:])
    return Quantization(f"{said.tool}, {' and '.join(kinds) or 'no layer'}", ranked[0], unusual, frozenset(skipped))


def _describe(scheme: Scheme) -> str:
    if scheme.code == "e2m1":
        return "NVFP4" if scheme.scale == "e4m3" else "MXFP4"
    if scheme.span > 1:
        return f"{_KINDS[scheme.code]} in blocks of {scheme.span}x{scheme.group}"
    return _KINDS[scheme.code] + (f" in groups of {scheme.group}" if scheme.group else "")
