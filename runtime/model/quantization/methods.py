"""Reads each tool's `quantization_config`, and refuses by name whatever the readers of tensors would get wrong."""

import re
from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, absent, choice
from hocket.runtime.model.quantization.compressed_tensors import compressed_tensors
from hocket.runtime.model.quantization.fields import group_size, integer_code, section, sections
from hocket.runtime.model.quantization.rules import EMBEDDING, HEAD, ROUTERS, Rule, Rules, everywhere
from hocket.runtime.model.quantization.schemes import Scheme

# The keys under which tools list the modules that they left unquantized.
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
# Keys that ask for further computation at run time, which no method here has.
_EXTRA_STEPS = ("adapter", "rotation", "rotation_config", "hadamard_config", "spinquant_config", "transform_config")

_FP8 = Scheme("fp8", activations=True, reader="fp8")
_FP8_BLOCKS = replace(_FP8, group=128, span=128, scale="32")
_NVFP4 = Scheme("e2m1", group=16, scale="e4m3", reader="modelopt")
_MODELOPT_SCHEMES = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_PB_WO": replace(_FP8_BLOCKS, activations=False),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
# The reader of tensors for each format that a config can name.
_GPTQ_READERS = {"gptq": "gptq", "gptq_v2": "gptq-v2"}
_AUTO_ROUND_READERS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq-v2",
    "auto_round": "gptq-v2",
    "auto_round:auto_awq": "awq",
}


def _skipped(config: ConfigFile, quantizes_head: bool = False) -> list[str]:
    """The patterns in the config's skip lists, and those of the modules that tools skip without saying so."""
    patterns = [pattern for key in _SKIP_LISTS for pattern in config.get(key, list[str], [])]
    patterns += [EMBEDDING, ROUTERS]
    if not quantizes_head:
        patterns.append(HEAD)
    return patterns


def _fp8(config: ConfigFile) -> Rules:
    choice(config, "fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    choice(config, "activation_scheme", ("dynamic", "static"), "dynamic")
    block_size = choice(config, "weight_block_size", (None, [128, 128]), None)
    scheme = _FP8_BLOCKS if block_size else _FP8
    return Rules(tool="FP8 checkpoint", rules=everywhere(scheme), skipped=_skipped(config))


def _modelopt(config: ConfigFile) -> Rules | None:
    if "quantization" in config.values:  # hf_quant_config.json nests its settings under this key.
        config = section(config, "quantization")
    if not config.values.get("quant_algo") and config.get("kv_cache_quant_algo|kv_cache_scheme", Any, None):
        return None
    if config.get("quant_algo", str).upper() == "MIXED_PRECISION":
        return _modelopt_mixed(config)
    scheme = _modelopt_scheme(config)
    for group in sections(config, "config_groups").values():
        _check_modelopt_group(group, scheme)
        _check_modelopt_group(section(group, "weights"), scheme)
    return Rules(tool="ModelOpt", rules=everywhere(scheme), skipped=_skipped(config))


def _modelopt_mixed(config: ConfigFile) -> Rules:
    """Each listed module has an algorithm of its own, and the others are not quantized."""
    absent(config, "pre_quant_scale", "has_zero_point")
    layers = sections(config, "quantized_layers")
    if not layers:
        raise ConfigError(f"{config.name}: quant_algo 'MIXED_PRECISION' needs quantized_layers.")
    rules = _sorted_by_scheme([(name, _modelopt_scheme(layer)) for name, layer in layers.items()])
    return Rules(tool="ModelOpt", rules=rules, skipped=_skipped(config, quantizes_head=True))


def _modelopt_scheme(config: ConfigFile) -> Scheme:
    upper_case = ConfigFile(config.name, {"quant_algo": config.get("quant_algo", str).upper()})
    algorithm = choice(upper_case, "quant_algo", tuple(_MODELOPT_SCHEMES))
    scheme = _MODELOPT_SCHEMES[algorithm]
    _check_modelopt_group(config, scheme)
    return scheme


def _check_modelopt_group(config: ConfigFile, scheme: Scheme) -> None:
    absent(config, "pre_quant_scale", "has_zero_point", "weight_scale_encoding")
    if scheme.group:
        choice(config, "group_size", (scheme.group,), scheme.group)


def _mxfp4(config: ConfigFile) -> Rules:
    """The format that gpt-oss ships in. Its codes and scales are those of compressed-tensors, under other names."""
    scheme = Scheme("e2m1", group=32, scale="e8m0", reader="compressed-tensors")
    return Rules(tool="gpt-oss", rules=[("experts", scheme)], skipped=_skipped(config))


def _integer_scheme(config: ConfigFile, reader: str) -> Scheme:
    """Integers as GPTQ and AWQ pack them. Both always store zeros, which the reader drops if they are symmetric."""
    is_awq = reader == "awq"
    bits = choice(config, "bits|w_bit", (4,) if is_awq else (4, 8))
    group = group_size(config, "group_size|q_group_size")
    symmetric = config.get("sym", bool, not is_awq)
    act_order = group > 0 and config.get("desc_act", bool, False) and not config.get("static_groups", bool, False)
    zero: Literal["integer"] | None = None if symmetric else "integer"
    return Scheme(integer_code(bits), group=group, zero=zero, shuffled=act_order, reader=reader)


def _overridden(config: ConfigFile, changes: ConfigFile) -> ConfigFile:
    return ConfigFile(changes.name, config.values | changes.values)


def _gptq(config: ConfigFile) -> Rules:
    absent(config, "is_marlin_format")
    choice(config, "pack_dtype", ("int32",), "int32")
    reader = _GPTQ_READERS[choice(config, "checkpoint_format|format", tuple(_GPTQ_READERS), "gptq")]
    skipped = _skipped(config, quantizes_head=config.get("lm_head", bool, False))
    if only := config.get("modules_in_block_to_quantize", list[list[str]], None):
        listed = "|".join(re.escape(name) for names in only for name in names)
        skipped.append(rf"re:model\.layers\.\d+\.(?!(?:{listed})$)")  # This matches a layer's other modules.
    # Each key of `dynamic` is a regex. After "-:" it skips modules, and otherwise it changes their settings.
    rules: list[Rule] = []
    for pattern, changes in sections(config, "dynamic").items():
        if pattern.startswith("-:"):
            skipped.append("re:" + pattern.removeprefix("-:"))
        else:
            scheme = _integer_scheme(_overridden(config, changes), reader)
            rules.append(("re:" + pattern.removeprefix("+:"), scheme))
    rules += everywhere(_integer_scheme(config, reader))
    return Rules(tool="GPTQ", rules=rules, skipped=skipped)


def _awq(config: ConfigFile) -> Rules:
    choice(config, "version|format", ("gemm", "GEMM"), "gemm")
    choice(config, "checkpoint_format", ("gemm", "GEMM"), "gemm")
    if config.get("backend", str, "") == "llm-awq":  # Only this backend packs in another way. The check raises.
        choice(config, "backend", ("autoawq",))
    absent(config, "dynamic")
    return Rules(tool="AWQ", rules=everywhere(_integer_scheme(config, "awq")), skipped=_skipped(config))


def _auto_round(config: ConfigFile) -> Rules:
    reader = _AUTO_ROUND_READERS[choice(config, "packing_format", tuple(_AUTO_ROUND_READERS))]

    def scheme_of(settings: ConfigFile) -> Scheme:
        choice(settings, "data_type", ("int",), "int")
        choice(settings, "act_bits", (16, 32), 16)
        return _integer_scheme(settings, reader)

    modules = {name: _overridden(config, changes) for name, changes in sections(config, "extra_config").items()}
    unquantized = {name for name, settings in modules.items() if settings.get("bits", int) >= 16}
    own_rules = [(name, scheme_of(settings)) for name, settings in modules.items() if name not in unquantized]
    return Rules(
        tool="AutoRound",
        rules=_sorted_by_scheme(own_rules) + everywhere(scheme_of(config)),
        skipped=[*_skipped(config, quantizes_head=HEAD in modules), *unquantized],
    )


def _bitsandbytes(config: ConfigFile) -> Rules:
    if config.get("load_in_4bit|_load_in_4bit", bool, False):
        code = choice(config, "bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
        double_quant = config.get("bnb_4bit_use_double_quant", bool, False)
        scheme = Scheme(code, group=64, scale="fixed" if double_quant else "32", reader="bitsandbytes")
    else:
        choice(config, "load_in_8bit|_load_in_8bit", (True,))
        absent(config, "llm_int8_has_fp16_weight")
        scheme = Scheme("int8", reader="bitsandbytes")
    skipped = [pattern for pattern in _skipped(config) if pattern != ROUTERS]  # This tool quantizes routers too.
    return Rules(tool="bitsandbytes", rules=everywhere(scheme), skipped=skipped)


def _mlx(config: ConfigFile) -> Rules:
    """Beside its settings, the config has a key for each module that differs: False, or settings of its own."""

    def scheme_of(settings: ConfigFile) -> Scheme:
        choice(settings, "mode", ("affine",), "affine")
        bits = choice(settings, "bits", (4, 8))
        group = choice(settings, "group_size", (32, 64, 128), 64)
        return Scheme(integer_code(bits), group=group, zero="float", reader="mlx")

    own_rules = []
    skipped: list[str] = []
    for name, value in config.values.items():
        # A plan cannot know how the experts' tensors are named, so both spellings get a pattern.
        spellings = {name, name.replace("switch_mlp", "experts.*")}
        if isinstance(value, dict):
            scheme = scheme_of(section(config, name))
            own_rules += [(spelling, scheme) for spelling in spellings]
        elif value is False:
            skipped += spellings
    return Rules(tool="MLX", rules=_sorted_by_scheme(own_rules) + everywhere(scheme_of(config)), skipped=skipped)


def _sorted_by_scheme(rules: list[tuple[str, Scheme]]) -> list[Rule]:
    """For rules whose order means nothing. Neighbouring rules with one scheme are matched together, which is faster."""
    return [*sorted(rules, key=lambda rule: repr(rule[1]))]


METHODS: dict[str, Callable[[ConfigFile], Rules | None]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mlx": _mlx,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_fp8": _modelopt,
    "modelopt_mixed": _modelopt,
    "mxfp4": _mxfp4,
}


def _unnamed_method(key: str, config: ConfigFile) -> str:
    """MLX and older versions of ModelOpt write no `quant_method`."""
    if key == "quantization":
        return "mlx"
    if "quant_algo" in config.values or config.get("producer", dict[str, Any], {}).get("name") == "modelopt":
        return "modelopt"
    return "an unnamed method"


def read_rules(model: ConfigFile) -> Rules | None:
    """Returns None if no weights are quantized, as in a checkpoint that only has scales for the KV cache."""
    keys = [key for key in ("quantization", "quantization_config", "compression_config") if model.values.get(key)]
    if not keys:
        return None
    config = section(model, keys[0])
    method = config.get("quant_method", str, _unnamed_method(keys[0], config))
    if method.lower() not in METHODS:
        raise ConfigError(
            f"{model.name}: quantization with {method!r} is not supported. These are: {', '.join(METHODS)}."
        )
    absent(config, *_EXTRA_STEPS)
    return METHODS[method.lower()](config)
