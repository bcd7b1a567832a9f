"""The options of the engine and of the server.

Each field of `EngineOptions` is a keyword argument of `LLM` and, written with dashes, a flag. Each field of
`ServerOptions` is a flag of `hocket serve`. Both classes validate their values when they are made.
"""

import dataclasses
import os
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import msgspec

from hocket.runtime.errors import ConfigError
from hocket.runtime.json_options import JSON_OPTIONS, json_text
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.speculative_config import SpeculativeConfig, parse_speculative_config
from hocket.runtime.vllm_options import Translation
from hocket.runtime.vllm_table import VALUE_NAMES

MOST_RANKS = 1024
MOST_REPLICAS = 256
SILENCE_SECONDS = 15.0
START_SILENCE_SECONDS = 60.0
_SECONDS_PER_DAY = 86400
_TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens", "kv_cache_tokens")
_SHORT_NUMBER = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?)([kKmM])")
_MULTIPLIERS = {"k": 1000, "K": 2**10, "m": 1000**2, "M": 2**20}
_LAYER_LIST = re.compile(r"( *-?[0-9]{1,9} *(,|$))*")
_API_KEY = re.compile(r"[!-~]{1,1024}")
# This matches a variable as shells, Kubernetes, template engines and Windows write it.
_PLACEHOLDER = re.compile(r"\$\{\w.*\}|\$\(\w+\)|\{\{.+\}\}|^\$[A-Za-z_]\w*$|^%\w+%$")

AtLoadFormat = Literal["fp8", "int8", "int4", "nvfp4", "fp8-residual"]
# These only confirm that a checkpoint is quantized already.
StoredFormat = Literal["awq", "gptq", "bitsandbytes", "compressed-tensors", "modelopt", "mxfp4"]


def _option(
    default: Any, help: str, *, alias: str | None = None, maximum: float = 2**31 - 1, allow_zero: bool = False
) -> Any:
    """Declares an option with its help text. A number must be positive, unless `allow_zero` is set."""
    metadata = {"help": help, "alias": alias, "maximum": maximum, "allow_zero": allow_zero}
    return dataclasses.field(default=default, metadata=metadata)


def _check_numbers(options: Any) -> None:
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        # `isinstance` would take booleans for numbers.
        if type(value) not in (int, float) or field.name == "seed":
            continue
        maximum = field.metadata["maximum"]
        allow_zero = field.metadata["allow_zero"]
        if 0 < value <= maximum or (allow_zero and value == 0):
            continue
        lower_bound = "at least 0" if allow_zero else "above 0"
        raise ConfigError(f"{field.name} must be {lower_bound} and at most {maximum}, not {value}.")


@dataclass(frozen=True)
class EngineOptions:
    model: str

    # Parallelism and processes
    tensor_parallel_size: int = _option(1, "ranks that each layer is sharded over", alias="--tp", maximum=MOST_RANKS)
    pipeline_parallel_size: int = _option(
        1, "pipeline stages that the layers are divided among", alias="--pp", maximum=MOST_RANKS
    )
    data_parallel_size: int = _option(
        1, "data-parallel copies of attention, which share the experts", alias="--dp", maximum=MOST_RANKS
    )
    enable_expert_parallel: bool = _option(False, "give each rank whole experts, not a slice of every expert")
    replicas: int = _option(1, "independent copies of the engine, behind one router", maximum=MOST_REPLICAS)
    overlap: Literal["auto", "on", "off"] = _option(
        "auto", "split a step into two micro-batches, so that one computes while the other communicates"
    )
    disable_custom_all_reduce: bool = _option(
        False, "all-reduce through NCCL even where GPUs can map each other's memory"
    )
    launcher: Literal["ray", "local"] | None = _option(None, "what starts the processes; ray for more than one worker")
    ray_address: str | None = _option(None, "join this Ray cluster (HOST:PORT or auto) instead of starting one")

    # Device and precision
    device: Literal["auto", "cuda", "cpu"] = _option("auto", "auto takes a GPU if there is one")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option("auto", "auto: 16 bits on a GPU, 32 on a CPU")
    quantization: Literal[AtLoadFormat, StoredFormat] | None = _option(
        None, "quantize a 16-bit checkpoint as it loads; a quantized one needs no flag"
    )
    quantize_head: bool = _option(False, "apply --quantization to the LM head too")
    quantize_activations: Literal["auto", "on", "off"] = _option(
        "auto", "8-bit activations for W8A8 formats: where that is faster, in every step, or never"
    )

    # KV cache
    kv_cache_dtype: Literal["auto", "fp8", "int8", "k8v4", "int4"] = _option(
        "auto", "format of the KV cache; auto is the model's dtype"
    )
    key_cache_dtype: Literal["auto", "fp8", "int8", "int4"] | None = _option(
        None, "format of the cached keys; overrides --kv-cache-dtype"
    )
    value_cache_dtype: Literal["auto", "fp8", "int8", "int4"] | None = _option(
        None, "format of the cached values; overrides --kv-cache-dtype"
    )
    kv_cache_group_size: Literal[32, 64, 128, 256] = _option(128, "channels that share a scale, at most head_dim")
    kv_cache_8bit_layers: str | None = _option(None, "layers that hold int8 in place of int4, such as 0,-1")
    rotate_keys: bool = _option(True, "centre and rotate keys before they are quantized")
    kv_cache_tokens: int | None = _option(None, "size of the KV cache in tokens; by default, what fits in memory")
    host_cache_gib: float = _option(0.0, "host memory for each rank's evicted prefixes", maximum=2**20, allow_zero=True)
    page_size: Literal[16, 32, 64, 128, 256] = _option(128, "tokens in a page (block) of the KV cache")

    # Scheduling and execution
    max_model_len: int | None = _option(None, "maximum tokens in a prompt plus its output; by default, the model's")
    max_num_seqs: int = _option(256, "maximum requests that run at once", maximum=16384)
    max_num_batched_tokens: int = _option(8192, "maximum tokens in one step", maximum=2**18)
    gpu_memory_utilization: float = _option(0.92, "fraction of each GPU's memory to use", maximum=1)
    enable_prefix_caching: bool = _option(True, "reuse the cached pages of earlier prompts")
    enable_shared_attention: bool = _option(
        True, "cascade attention: read a prefix that running requests share once for all of them"
    )
    enforce_eager: bool = _option(False, "capture no CUDA graphs")
    steps_in_flight: Literal[1, 2] = _option(
        2, "2 schedules a step while the previous one runs; each further pipeline stage adds one"
    )

    # Speculative decoding
    speculative_config: SpeculativeConfig | None = _option(  # noqa: RUF009 (it is frozen)
        None, 'a drafter, as in {"method": "ngram"} or {"model": NAME}; by default, any MTP layers of the model'
    )

    # Failures
    step_timeout: float | None = _option(
        None,
        "a fixed limit in seconds for a step or a silent process; by default it follows from the work",
        maximum=_SECONDS_PER_DAY,
    )
    recovery_timeout: float = _option(
        900.0,
        "seconds that requests wait for a replica to restart; 0 turns restarts off",
        maximum=_SECONDS_PER_DAY,
        allow_zero=True,
    )

    # The checkpoint
    revision: str | None = _option(None, "a branch, tag or commit of the model on the hub")
    download_dir: str | None = _option(None, "the folder for downloads from the hub; by default, the hub's cache")
    tokenizer: str | None = _option(None, "take the tokenizer from this name on the hub, or this folder")
    tokenizer_revision: str | None = _option(None, "a branch, tag or commit of the tokenizer on the hub")
    chat_template: str | None = _option(None, "a Jinja file, or its text, in place of the tokenizer's template")
    hf_overrides: str | None = _option(None, "a JSON object whose keys replace those of config.json")
    generation_config: str = _option(
        "auto", "where sampling defaults come from: auto is the checkpoint, vllm is nowhere, or name a folder"
    )
    override_generation_config: str | None = _option(None, 'sampling defaults as JSON, such as {"temperature": 0.5}')

    # Loading and serving
    seed: int | None = _option(None, "makes sampling repeatable, for requests that come in the same order")
    load_format: Literal["auto", "dummy"] = _option("auto", "dummy makes random weights from config.json alone")
    skip_tokenizer_init: bool = _option(False, "load no tokenizer: prompts and outputs are token ids")
    served_model_name: str | tuple[str, ...] | None = _option(
        None, "the name that clients know the model by; by default, MODEL"
    )
    api_key: str | tuple[str, ...] | None = dataclasses.field(
        default=None, repr=False, metadata={"help": "the key that a server's clients must give", "alias": None}
    )

    def __post_init__(self) -> None:
        if self.api_key == ():
            raise ConfigError("api_key is an empty list. Give at least one key.")
        for key in self.api_keys:
            check_api_key(key)
            _refuse_placeholder(key)
        _check_numbers(self)
        if not -(2**63) <= (self.seed or 0) < 2**64:
            raise ConfigError("seed must fit in 64 bits.")
        if self.skip_tokenizer_init and (self.tokenizer or self.chat_template):
            raise ConfigError("--tokenizer and --chat-template need a tokenizer. Drop --skip-tokenizer-init.")
        if self.parallel.ranks > MOST_RANKS:
            raise ConfigError(f"--tp, --pp and --dp make {self.parallel.ranks} ranks, and the most is {MOST_RANKS}.")
        if self.quantize_head and not self.quantization:
            raise ConfigError("--quantize-head needs --quantization.")
        if self.ray_address and self.launcher == "local":
            raise ConfigError("ray_address needs the ray launcher. Drop --launcher local.")
        if self.kv_cache_tokens and self.kv_cache_tokens < self.page_size:
            raise ConfigError(
                f"A cache of {self.kv_cache_tokens} tokens is smaller than a page. Raise --kv-cache-tokens."
            )
        if self.host_cache_gib and not self.enable_prefix_caching:
            raise ConfigError("--host-cache-gib holds prefixes, so it needs prefix caching.")
        is_forced = self.speculative_config and self.speculative_config.synthetic_acceptance_length
        if is_forced and self.load_format != "dummy":
            raise ConfigError("synthetic_acceptance_length gives wrong text, so it needs --load-format dummy.")
        if not _LAYER_LIST.fullmatch(self.kv_cache_8bit_layers or ""):
            raise ConfigError("--kv-cache-8bit-layers takes numbers with commas between them, such as 0,-1.")

    @property
    def api_keys(self) -> tuple[str, ...]:
        if isinstance(self.api_key, str):
            return (self.api_key,)
        return self.api_key or ()

    @property
    def served_names(self) -> tuple[str, ...]:
        """Requests may give any of these. Responses and metrics have the first."""
        if isinstance(self.served_model_name, str):
            return (self.served_model_name or self.model,)
        return self.served_model_name or (self.model,)

    @property
    def eight_bit_layers(self) -> list[int]:
        numbers = (self.kv_cache_8bit_layers or "").split(",")
        return [int(number) for number in numbers if number]

    @property
    def parallel(self) -> ParallelLayout:
        return ParallelLayout(
            self.tensor_parallel_size, self.data_parallel_size, self.pipeline_parallel_size, self.enable_expert_parallel
        )

    @property
    def most_steps_in_flight(self) -> int:
        return self.steps_in_flight + self.pipeline_parallel_size - 1

    @property
    def silence_seconds(self) -> float:
        """How long a serving process may send no heartbeat before its replica fails."""
        return self.step_timeout or SILENCE_SECONDS

    @property
    def start_silence_seconds(self) -> float:
        """How long a starting process may send no heartbeat. Imports and compilers can hold the GIL for long."""
        return max(self.silence_seconds, START_SILENCE_SECONDS)

    @property
    def beat_seconds(self) -> float:
        """How often a worker or a controller sends a heartbeat."""
        return min(1.0, self.silence_seconds / 4)

    @property
    def uses_ray(self) -> bool:
        if self.launcher:
            return self.launcher == "ray"
        return self.replicas * self.parallel.ranks > 1 or bool(self.ray_address)


@dataclass(frozen=True)
class ServerOptions:
    host: str = _option("127.0.0.1", "the address to listen on")
    port: int = _option(8000, "the HTTP port; 0 picks a free one", maximum=65535, allow_zero=True)
    grpc_port: int = _option(50051, "the gRPC port; 0 picks a free one", maximum=65535, allow_zero=True)
    ssl_certfile: str | None = _option(None, "serve HTTP and gRPC over TLS, with this PEM certificate chain")
    ssl_keyfile: str | None = _option(None, "the certificate's private key, unless that is in the same file")
    allowed_origins: tuple[str, ...] = _option((), "CORS origins that may call, such as https://example.com, or *")
    max_queued_requests: int = _option(4096, "maximum requests that wait, beyond those that can run", allow_zero=True)
    shutdown_timeout: float | None = _option(
        None,
        "seconds that open requests get after SIGTERM; 30, or 25 on Kubernetes and Slurm",
        maximum=_SECONDS_PER_DAY,
        allow_zero=True,
    )
    tool_call_parser: (
        Literal[
            "hermes",
            "llama3_json",
            "openai",
            "qwen3_coder",
            "glm45",
            "deepseek_v3",
            "deepseek_v31",
            "kimi_k2",
            "granite",
            "mistral",
            "pythonic",
            "gemma3",
            "functiongemma",
            "glm47",
            "granite4",
            "llama4_json",
            "llama4_pythonic",
            "qwen3_json",
            "qwen3_xml",
            "none",
        ]
        | None
    ) = _option(None, "by default, detected from the chat template")
    reasoning_parser: (
        Literal["qwen3", "deepseek_r1", "openai_gptoss", "glm45", "glm47", "deepseek_v3", "kimi_k2", "none"] | None
    ) = _option(None, "by default, detected from the chat template")

    def __post_init__(self) -> None:
        _check_numbers(self)
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile.")


def check_api_key(key: str | None) -> None:
    """Refuses a malformed key. An empty one, as from a shell variable that is not set, must not leave a server open."""
    if key is None:
        return
    if not isinstance(key, str) or not _API_KEY.fullmatch(key):
        raise ConfigError("api_key must be 1 to 1024 ASCII letters, digits and signs, with no spaces.")


def _refuse_placeholder(key: str) -> None:
    """A variable that nothing has filled in would be a key that anyone can guess."""
    if _PLACEHOLDER.search(key):
        raise ConfigError("api_key looks like a variable that was not filled in. Put the key in HOCKET_API_KEY.")


def plain_option(name: str, value: Any) -> Any:
    """Turns other common spellings into the option's own: torch.float16, "half", "32k", or a list of layers."""
    if name == "kv_cache_8bit_layers" and isinstance(value, list | tuple):
        return ",".join(str(layer) for layer in value)
    if name == "speculative_config" and value is not None:
        return parse_speculative_config(value)
    if name in JSON_OPTIONS and value is not None:
        return json_text(name, value)
    if name in _TOKEN_COUNTS:
        return _token_count(name, value)
    if name == "dtype":
        value = str(value).removeprefix("torch.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        return VALUE_NAMES.get(name, {}).get(value, value)
    return value


def _token_count(name: str, value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. Its length of `auto` or -1 is the default here."""
    if name == "max_model_len" and str(value) in ("auto", "-1"):
        return None
    if isinstance(value, str) and (match := _SHORT_NUMBER.fullmatch(value)):
        return int(Fraction(match[1]) * _MULTIPLIERS[match[2]])
    return value


def parse_options(model: str | os.PathLike[str], **options: Any) -> EngineOptions:
    """Makes the options from a user's keyword arguments, whose names and types it checks. None is a default."""
    translation = Translation(EngineOptions.__dataclass_fields__)
    for name, value in options.items():
        translation.add(name, value, spelling=name)
    values = {name: plain_option(name, value) for name, value in translation.finish().items() if value is not None}
    try:
        return msgspec.convert({"model": os.fspath(model), **values}, EngineOptions)
    except msgspec.ValidationError as error:
        # msgspec names a field by its JSON path, such as `$.dtype`.
        raise ConfigError(str(error).replace("$.", "")) from None
