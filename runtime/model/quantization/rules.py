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
from hocket.runtime.model.quantization.resolved import Quantization
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.tensors import ModuleKind
from hocket.runtime.model.tensor_names import stored_names

HEAD = "lm_head"
EMBEDDING = "model.embed_tokens"
# These three patterns match a kind of module, whatever a family calls it.
PROJECTIONS = "<projections>"
ROUTERS = "<routers>"
DELICATE = "<delicate>"  # Projections that only a checkpoint's own tool quantizes.
EVERYTHING = (PROJECTIONS, DELICATE, ROUTERS, HEAD, EMBEDDING)
_KIND_PATTERNS: dict[ModuleKind, str] = {"projection": PROJECTIONS, "router": ROUTERS, "delicate": DELICATE}

# A config comes from a stranger, so the work that its patterns can cause is bounded.
SECONDS = 10.0  # Processor time for matching all patterns against all modules.
_LONGEST_GLOB = 512
_MOST_STATES = 300_000
_MOST_MODULES = 500_000

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_CODE_NAMES = {
    "int4": "4 bits",
    "int8": "8 bits",
    "fp8": "FP8",
    "fp8+4": "FP8 with a 4-bit correction",
    "nf4": "NF4",
    "fp4": "FP4",
}

Rule = tuple[str, Scheme | None]  # A pattern, and the scheme of the modules that it matches.


class Rules(NamedTuple):
    """What a quantization config says. The first rule whose pattern matches a module gives its scheme."""

    tool: str
    rules: Sequence[Rule]
    skipped: Sequence[str] = ()


def everywhere(scheme: Scheme | None) -> list[Rule]:
    return [(pattern, scheme) for pattern in EVERYTHING]


class Patterns:
    """A set of patterns for the names of modules.

    A pattern is a regex, a glob, or a run of whole words of the dotted name, such as "q_proj" or "layers.3".
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        expressions = []
        for pattern in _with_unfused(patterns):
            is_regex = pattern.startswith(("re:", ".*")) or any(mark in pattern for mark in "\\^$(|")
            is_glob = any(mark in pattern for mark in "*?[")
            if is_regex:
                expressions.append(pattern.removeprefix("re:"))
            elif is_glob:
                if len(pattern) > _LONGEST_GLOB:
                    raise ConfigError(f"The quantization config's patterns are too large, from {pattern[:80]!r} on.")
                expressions.append(fnmatch.translate(pattern))
            else:
                self._names.add(pattern.removesuffix(".weight").strip("."))
        self._last_words = {name.rpartition(".")[2] for name in self._names}
        self._expression = _compile(expressions) if expressions else None

    def match(self, module: str, kind: str, deadline: float) -> bool:
        """`kind` is the pattern for the module's kind. Raises TimeoutError when `time.thread_time()` is `deadline`."""
        if kind in self._names:
            return True
        words = module.split(".")
        for end, word in enumerate(words, 1):
            if word in self._last_words and any(".".join(words[start:end]) in self._names for start in range(end)):
                return True
        if not self._expression:
            return False
        return bool(self._expression.match(module, timeout=_seconds_left(deadline)))


def resolve(config: Rules, shape: ModelShape, outside_layers: Sequence[str] = ()) -> Quantization:
    """`outside_layers` names the matrices that a drafter has beside its layers, its embedding and its head."""
    try:
        modules_by_scheme, skipped = _match_modules(config, shape, outside_layers)
    except TimeoutError:
        raise ConfigError(f"The quantization config's patterns take over {SECONDS:g} seconds to match.") from None
    commonest_first = sorted(modules_by_scheme, key=lambda scheme: -len(modules_by_scheme[scheme]))
    in_use = [scheme for scheme in commonest_first if scheme and modules_by_scheme[scheme] - skipped]
    description = " and ".join(dict.fromkeys(map(_describe, in_use))) or "no layer"
    return Quantization(
        name=f"{config.tool}, {description}",
        usual=commonest_first[0],
        unusual=tuple((scheme, frozenset(modules_by_scheme[scheme])) for scheme in commonest_first[1:]),
        skipped=frozenset(skipped),
    )


def _match_modules(
    config: Rules, shape: ModelShape, outside_layers: Sequence[str]
) -> tuple[dict[Scheme | None, set[str]], set[str]]:
    """Returns the modules of each scheme, and the modules that the skip list names."""
    deadline = time.thread_time() + SECONDS
    skip_list = Patterns(config.skipped)
    rules = []
    for scheme, same_scheme in groupby(config.rules, key=lambda rule: rule[1]):
        rules.append((Patterns(pattern for pattern, _ in same_scheme), scheme))
        _seconds_left(deadline)

    modules_by_scheme: dict[Scheme | None, set[str]] = defaultdict(set)
    skipped = set()
    for module, kind in _modules(shape, outside_layers):
        _seconds_left(deadline)
        names = stored_names(module, shape)
        matches = (scheme for patterns, scheme in rules for name in names if patterns.match(name, kind, deadline))
        modules_by_scheme[next(matches, None)].add(module)
        if any(skip_list.match(name, kind, deadline) for name in names):
            skipped.add(module)
    return modules_by_scheme, skipped


def _modules(shape: ModelShape, outside_layers: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The name of each matrix, in every spelling that the family has, with the pattern for its kind."""
    yield EMBEDDING, EMBEDDING
    yield HEAD, HEAD
    for module in outside_layers:
        yield module, DELICATE
    if 3 * sum(spec.feed_forward.num_experts for spec in shape.layer_specs) > _MOST_MODULES:
        raise ConfigError(f"A quantized model may have at most {_MOST_MODULES} matrices.")
    whole = shape.whole
    modules = {}
    for spec in shape.distinct_layers:
        attention = [(matrix.name, matrix.kind) for matrix in spec.attention.matrices(whole)]
        modules[spec] = [*attention, *spec.feed_forward.modules(whole)]
    for layer, spec in enumerate(shape.layer_specs):
        for name, kind in modules[spec]:
            yield f"model.layers.{layer}.{name}", _KIND_PATTERNS[kind]


def _with_unfused(patterns: Iterable[str]) -> Iterator[str]:
    """Lists that are made for vLLM name its fused layers. This adds a pattern for each layer that is fused in one."""
    for pattern in patterns:
        yield pattern
        for fused, projections in _FUSED.items():
            if fused in pattern:
                yield from (pattern.replace(fused, projection) for projection in projections)


def _seconds_left(deadline: float) -> float:
    seconds = deadline - time.thread_time()
    if seconds <= 0:
        raise TimeoutError
    return seconds


def _compile(expressions: list[str]) -> "regex.Pattern[str]":
    # Counted repeats are unrolled during compilation, where no timeout applies. So their size is estimated first.
    states = 0
    for text in expressions:
        counts = regex.findall(r"\{\s*(\d{1,9})", text)[:64]
        states += len(text) * math.prod(max(int(count), 1) for count in counts)
        if states > _MOST_STATES:
            raise ConfigError(f"The quantization config's patterns are too large, from {text[:80]!r} on.")
    alternatives = "|".join(f"(?:{text})" for text in expressions)
    try:
        return regex.compile(f"(?|{alternatives})")  # After "(?|", each alternative numbers its own groups.
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ConfigError(f"The quantization config holds an invalid regular expression: {error}.") from None


def _describe(scheme: Scheme) -> str:
    if scheme.code == "e2m1":
        return "NVFP4" if scheme.scale == "e4m3" else "MXFP4"
    name = _CODE_NAMES[scheme.code]
    if scheme.span > 1:
        return f"{name} in blocks of {scheme.span}x{scheme.group}"
    if scheme.group:
        return f"{name} in groups of {scheme.group}"
    return name
