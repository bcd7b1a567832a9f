"""How an encoder's checkpoint turns a text's states into one result, from the files of sentence-transformers."""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Size
from hocket.runtime.model.shape import PoolerShape

POOLING_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*Pooling/*.json"]
_MODES = {  # by the older name, in the order in which their vectors are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class _Module(msgspec.Struct):
    path: str
    type: str


def read_pooling(pooler: PoolerShape, config: ConfigFile, folder: Path) -> PoolerShape:
    """Without those files, an embedding is the mean of the states, and a score passes a sigmoid."""
    names = *POOLING_FILES[1:3], "tokenizer_config.json"
    inputs, model, tokenizer = (ConfigFile.optional(folder / name) for name in names)
    usual = inputs.get("max_seq_length", Size, None) or tokenizer.get("model_max_length", float, pooler.usual_length)
    prompt = model.get("prompts", dict[str, str | None], {}).get(model.get("default_prompt_name", str, None)) or ""
    pooler = replace(
        pooler,
        usual_length=int(max(1, min(pooler.usual_length, usual))),
        lowercase=inputs.get("do_lower_case", bool, False),
        prompt=prompt,
    )
    for module in _modules(folder / POOLING_FILES[0]):
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling" and not pooler.head:
            pooler = replace(pooler, modes=_modes(ConfigFile.read(folder / module.path / "config.json"), bool(prompt)))
        elif kind == "Normalize" and not pooler.head:
            pooler = replace(pooler, normalize=True)
        elif kind != "Transformer" or module.path:
            raise ConfigError(f"modules.json in {folder} has a {kind} in {module.path!r}, which is not supported.")
    return replace(pooler, sigmoid=_has_sigmoid(config, model)) if pooler.head else pooler


def _modules(path: Path) -> list[_Module]:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), list[_Module]) if path.exists() else []
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path} is not a readable list of modules: {error}.") from None


def _modes(file: ConfigFile, prompted: bool) -> tuple[str, ...]:
    flagged = [mode for name, mode in _MODES.items() if file.get(f"pooling_mode_{name}", bool, False)]
    named = file.get("pooling_mode", str | list[str], None) or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - set(_MODES.values()):
        raise ConfigError(f"The pooling mode {min(unknown)!r} in {file.name} is not supported.")
    if prompted and not file.get("include_prompt", bool, True):
        raise ConfigError(f"include_prompt in {file.name} is false, which is not supported with a default prompt.")
    return modes


def _has_sigmoid(config: ConfigFile, model: ConfigFile) -> bool:
    older = ConfigFile(config.name, config.values | config.get("sentence_transformers", dict[str, Any], {}))
    usual = older.get("activation_fn|sbert_ce_default_activation_function", str, "Sigmoid")
    if (name := model.get("activation_fn", str, usual).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise ConfigError(f"The activation {name} of this reranker is not supported. Sigmoid and Identity are.")
    return bool(name == "Sigmoid")
