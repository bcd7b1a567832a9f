"""How an encoder's checkpoint turns a text's states into one result, from the files of sentence-transformers."""

import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Size, absent, require
from hocket.runtime.model.kinds.pooling import PoolingKind

_MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
# The settings of the Transformer module. Early versions named the file for the family.
_INPUT_FILES = ["sentence_bert_config.json", "sentence_roberta_config.json", "sentence_xlm-roberta_config.json"]
POOLING_FILES = [_MODULES_FILE, _MODEL_FILE, *_INPUT_FILES, "*Pooling/*.json", "*Normalize/*.json"]
# These keys hold arguments for transformers' loaders and tokenizer, which may change anything.
_FORWARDED_KEYS = (
    "processing_kwargs",
    "model_kwargs",
    "processor_kwargs",
    "config_kwargs",
    "model_args",
    "tokenizer_args",
    "config_args",
    "tokenizer_name_or_path",
)
# The pooling modes by their older names, in the order in which their vectors are concatenated.
_MODES = {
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

    @property
    def kind(self) -> str:
        """The class's name without its package, which differs between versions. Other classes keep their full names."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def read_pooling(pooler: PoolingKind, config: ConfigFile, folder: Path) -> PoolingKind:
    """Applies the files of sentence-transformers.

    Without them, an embedding is the mean of the hidden states, and a score passes a sigmoid.
    """
    inputs_file = next((name for name in _INPUT_FILES if (folder / name).exists()), _INPUT_FILES[0])
    inputs = ConfigFile.optional(folder / inputs_file)
    model = ConfigFile.optional(folder / _MODEL_FILE)
    tokenizer = ConfigFile.optional(folder / "tokenizer_config.json")
    _check_plain_forward(inputs, model, scores=bool(pooler.head))
    length = inputs.get("max_seq_length", Size, None) or tokenizer.get("model_max_length", float, pooler.usual_length)
    prompts = model.get("prompts", dict[str, str | None], {})
    prompt = prompts.get(model.get("default_prompt_name", str, None)) or ""
    pooler = replace(
        pooler,
        usual_length=int(max(1, min(pooler.usual_length, length))),
        lowercase=inputs.get("do_lower_case", bool, False),
        prompt=prompt,
    )
    pooled = False
    for module in _modules(folder / _MODULES_FILE):
        settings = folder / module.path / "config.json"
        if module.kind == "Pooling" and not pooler.head and not pooled:
            pooler = replace(pooler, modes=_modes(ConfigFile.read(settings), bool(prompt)))
            pooled = True
        elif module.kind == "Normalize" and pooled:
            vector = "sentence_embedding"
            require(ConfigFile.optional(settings), module_input_name=vector, module_output_name=vector)
            pooler = replace(pooler, normalize=True)
        elif module.kind != "Transformer" or module.path:
            raise ConfigError(
                f"{_MODULES_FILE} in {folder} has a {module.kind} in {module.path!r}, which is not supported."
            )
    if pooler.head:
        return replace(pooler, sigmoid=_has_sigmoid(config, model))
    return replace(pooler, dimensions=model.get("truncate_dim", Size, None))


def refuse_embedding_decoder(folder: Path, tensor_names: Container[str]) -> None:
    """Such a checkpoint names a causal LM as its architecture, but pools its states, and is saved without a head."""
    if any(module.kind == "Pooling" for module in _modules(folder / _MODULES_FILE)):
        sign = f"{_MODULES_FILE} has a Pooling"
    elif "embed_tokens.weight" in tensor_names:
        sign = "its weights are those of a base model, without a head"
    else:
        return
    raise ConfigError(
        f"{folder} is an embedding model on a decoder ({sign}), which is not supported. "
        "Embedding models on BERT, RoBERTa and XLM-RoBERTa are."
    )


def _check_plain_forward(inputs: ConfigFile, model: ConfigFile, scores: bool) -> None:
    """Refuses a model whose Transformer module does anything but run the encoder on the tokenized text."""
    absent(inputs, *_FORWARDED_KEYS, "query_expansion")
    text = {"method": "forward", "method_output_name": "logits" if scores else "last_hidden_state"}
    require(
        inputs,
        transformer_task="sequence-classification" if scores else "feature-extraction",
        modality_config={"text": text},
        module_output_name="scores" if scores else "token_embeddings",
    )
    require(model, model_type="CrossEncoder" if scores else "SentenceTransformer")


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
    # Older checkpoints name the activation in config.json, and newer ones in the model's own file.
    older = ConfigFile(config.name, config.values | config.get("sentence_transformers", dict[str, Any], {}))
    default = older.get("activation_fn|sbert_ce_default_activation_function", str, "Sigmoid")
    class_path: str = model.get("activation_fn", str, default)
    name = class_path.rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise ConfigError(f"The activation {name} of this reranker is not supported. Sigmoid and Identity are.")
    return name == "Sigmoid"
