"""Reads each tool's `quantization_config`, and refuses by name whatever the readers of tensors would get wrong."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, absent, choice
from hocket.runtime.model.quantization.compressed_tensors import compressed_tensors
from hocket.runtime.model.quantization.fields import group_size, integer_code, section, sections
from hocket.runtime.model.quantization.rules import EMBEDDING, HEAD, ROUTERS, Rule, Rules, everywhere
from hocket.runtime.model.quantization.schemes import Scheme

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
_EXTRA_STEPS = ("adapter", "rotation", "rotation_config", "hadamard_config", "spinquant_config", "transform_config")
_FP8 = Scheme("fp8", activations=True, reader="fp8")
_FP8_BLOCKS = replace(_FP8, group=128, span=128, scale="32")
_NVFP4 = Scheme("e2m1", 16, scale="e4m3", reader="modelopt")
_MODELOPT = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_PB_WO": replace(_FP8_BLOCKS, activations=False),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def _skipped(config: ConfigFile, head: bool = False) -> list[str]:
    listed = [pattern for key in _SKIP_LISTS for pattern in config.get(key, list[str], [])]
    return [*listed, EMBEDDING, ROUTERS, *([] if head else [HEAD])]


def _fp8(config: ConfigFile) -> Rules:
    choice(config, "fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    choice(config, "activation_scheme", ("dynamic", "static"), "dynamic")
    blocks = choice(config, "weight_block_size", (None, [128, 128]), None)
    return Rules("FP8 checkpoint", everywhere(_FP8_BLOCKS if blocks else _FP8), _skipped(config))


def _modelopt(config: ConfigFile) -> Rules | None:
    if "quantization" in config.values:  # as hf_quant_config.json nests it
        config = section(config, "quantization")
    if not config.values.get("quant_algo") and config.get("kv_cache_quant_algo|kv_cache_scheme", Any, None):
        return None
    if config.get("quant_algo", str).upper() == "MIXED_PRECISION":
        return _modelopt_mixed(config)
    scheme = _modelopt_scheme(config)
    for group in sections(config, "config_groups").values():
        _check_modelopt_group(group, scheme)
        _check_modelopt_group(section(group, "weights"), scheme)
    return Rules("ModelOpt", everywhere(scheme), _skipped(config))


def _modelopt_mixed(config: ConfigFile) -> Rules:
    """Each listed module has an algorithm of its own, and the others are not quantized."""
    absent(config, "pre_quant_scale", "has_zero_point")
    layers = sections(config, "quantized_layers")
    if not layers:
        raise ConfigError(f"{config.name}: quant_algo 'MIXED_PRECISION' needs quantized_layers.")
    rules = _by_scheme([(name, _modelopt_scheme(layer)) for name, layer in layers.items()])
    return Rules("ModelOpt", rules, _skipped(config, head=True))


def _modelopt_scheme(config: ConfigFile) -> Scheme:
    upper_case = ConfigFile(config.name, {"quant_algo": config.get("quant_algo", str).upper()})
    scheme = _MODELOPT[choice(upper_case, "quant_algo", tuple(_MODELOPT))]
    _check_modelopt_group(config, scheme)
    return scheme


def _check_modelopt_group(config: ConfigFile, scheme: Scheme) -> None:
    absent(config, "pre_quant_scale", "has_zero_point", "weight_scale_encoding")
    if scheme.group:
        choice(config, "group_size", (scheme.group,), scheme.group)


def _mxfp4(config: ConfigFile) -> Rules:
    """As gpt-oss ships. Its codes and scales are those of compressed-tensors, under other names."""
    return Rules(
        "gpt-oss", [("experts", Scheme("e2m1", 32, scale="e8m0", reader="compressed-tensors"))], _skipped(config)
    )


def _integers(config: ConfigFile, reader: str) -> Scheme:
    """As GPTQ and AWQ pack them. Both always store zeros, and the reader drops them if they are all in the middle."""
    bits = choice(config, "bits|w_bit", (4,) if reader == "awq" else (4, 8))
    group, symmetric = group_size(config, "group_size|q_group_size"), config.get("sym", bool, reader != "awq")
    shuffled = group > 0 and config.get("desc_act", bool, False) and not config.get("static_groups", bool, False)
    return Scheme(integer_code(bits), group, zero=None if symmetric else "integer", shuffled=shuffled, reader=reader)


def _overridden(config: ConfigFile, changes: ConfigFile) -> ConfigFile:
    return ConfigFile(changes.name, config.values | changes.values)


def _gptq(config: ConfigFile) -> Rules:
    absent(config, "is_marlin_format")
    choice(config, "pack_dtype", ("int32",), "int32")
    readers = {"gptq": "gptq", "gptq_v2": "gptq-v2"}
    reader = readers[choice(config, "checkpoint_format|format", tuple(readers), "gptq")]
    rules: list[Rule] = []
    skipped = _skipped(config, config.get("lm_head", bool, False))
    if blocks := config.get("modules_in_block_to_quantize", list[list[str]], None):
        listed = "|".join(re.escape(name) for names in blocks for name in names)
        skipped.append(rf"re:model\.layers\.\d+\.(?!(?:{listed})$)")
    for pattern, changes in sections(config, "dynamic").items():
        if pattern.startswith("-:"):
            skipped.append("re:" + pattern.removeprefix("-:"))
        else:
            rules.append(("re:" + pattern.removeprefix("+:"), _integers(_overridden(config, changes), reader)))
    return Rules("GPTQ", rules + everywhere(_integers(config, reader)), skipped)


def _awq(config: ConfigFile) -> Rules:
    choice(config, "version|format", ("gemm", "GEMM"), "gemm")
    choice(config, "checkpoint_format", ("gemm", "GEMM"), "gemm")
    if config.get("backend", str, "") == "llm-awq":
        choice(config, "backend", ("autoawq",))
    absent(config, "dynamic")
    return Rules("AWQ", everywhere(_integers(config, "awq")), _skipped(config))


def _auto_round(config: ConfigFile) -> Rules:
    readers = {
        "auto_round:auto_gptq": "gptq",
        "auto_round:gptqmodel": "gptq-v2",
        "auto_round": "gptq-v2",
        "auto_round:auto_awq": "awq",
    }
    reader = readers[choice(config, "packing_format", tuple(readers))]

    def scheme(part: ConfigFile) -> Scheme:
        choice(part, "data_type", ("int",), "int")
        choice(part, "act_bits", (16, 32), 16)
        return _integers(part, reader)

    layers = {name: _overridden(config, changes) for name, changes in sections(config, "extra_config").items()}
    plain = {name for name, layer in layers.items() if layer.get("bits", int) >= 16}
    rules = _by_scheme([(name, scheme(layer)) for name, layer in layers.items() if name not in plain])
    return Rules("AutoRound", rules + everywhere(scheme(config)), [*_skipped(config, HEAD in layers), *plain])


def _bitsandbytes(config: ConfigFile) -> Rules:
    if config.get("load_in_4bit|_load_in_4bit", bool, False):
        code = choice(config, "bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
        nested = config.get("bnb_4bit_use_double_quant", bool, False)
        scheme = Scheme(code, 64, scale="fixed" if nested else "32", reader="bitsandbytes")
    else:
        choice(config, "load_in_8bit|_load_in_8bit", (True,))
        absent(config, "llm_int8_has_fp16_weight")
        scheme = Scheme("int8", reader="bitsandbytes")
    return Rules("bitsandbytes", everywhere(scheme), [name for name in _skipped(config) if name != ROUTERS])


def _mlx(config: ConfigFile) -> Rules:
    def scheme(part: ConfigFile) -> Scheme:
        choice(part, "mode", ("affine",), "affine")
        bits, group = choice(part, "bits", (4, 8)), choice(part, "group_size", (32, 64, 128), 64)
        return Scheme(integer_code(bits), group, zero="float", reader="mlx")

    def spellings(name: str) -> set[str]:
        return {name, name.replace("switch_mlp", "experts.*")}  # A plan cannot know how the tensors are named.

    schemes = {name: scheme(section(config, name)) for name, value in config.values.items() if isinstance(value, dict)}
    rules = [(spelling, schemes[name]) for name in schemes for spelling in spellings(name)]
    skipped = [spelling for name, value in config.values.items() if value is False for spelling in spellings(name)]
    return Rules("MLX", _by_scheme(rules) + everywhere(scheme(config)), skipped)


def _by_scheme(rules: list[tuple[str, Scheme]]) -> list[Rule]:
    """For rules whose order means nothing: neighbours with one scheme are matched as one."""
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
    """None if no weights are quantized, as in a checkpoint that only has scales for the KV cache."""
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
