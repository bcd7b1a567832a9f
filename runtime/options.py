"""The engine's options, which are keyword arguments of `LLM` and, with dashes, flags; and those of `hocket serve`."""

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.parallel_layout import ParallelLayout

MOST_RANKS = 1024
MOST_REPLICAS = 256
SILENCE_SECONDS = 15.0
START_SILENCE_SECONDS = 60.0
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
# Variables as shells, Kubernetes, template engines and Windows write them.
_PLACEHOLDER = re.compile(r"\$\{\w.*\}|\$\(\w+\)|\{\{.+\}\}|^\$[A-Za-z_]\w*$|^%\w+%$")


def _option(
    default: Any, meaning: str, *, alias: str | None = None, most: float = 2**31 - 1, zero: bool = False
) -> Any:
    """A number must be above 0, unless `zero` allows that too."""
    return dataclasses.field(default=default, metadata={"help": meaning, "alias": alias, "most": most, "zero": zero})


def _check_numbers(options: Any) -> None:
    for field in dataclasses.fields(options):
        value, rule = getattr(options, field.name), field.metadata
        if type(value) in (int, float) and not (0 < value <= rule["most"] or (rule["zero"] and value == 0)):
            least = "at least" if rule["zero"] else "above"
            raise ConfigError(f"{field.name} must be {least} 0 and at most {rule['most']}, not {value}.")


@dataclass(frozen=True)
class EngineOptions:
    model: str
    tensor_parallel_size: int = _option(1, "how many ranks share each layer", alias="--tp", most=1024)
    pipeline_parallel_size: int = _option(1, "how many stages share the layers", alias="--pp", most=1024)
    data_parallel_size: int = _option(1, "how many copies of attention share the experts", alias="--dp", most=1024)
    enable_expert_parallel: bool = _option(False, "give each rank whole experts, not a slice of every expert")
    replicas: int = _option(1, "how many copies of all those ranks share the requests", most=MOST_REPLICAS)
    overlap: Literal["auto", "on", "off"] = _option("auto", "compute half of a step while the other half travels")
    disable_custom_all_reduce: bool = _option(False, "sum through NCCL even where GPUs can map each other's memory")
    launcher: Literal["ray", "local"] | None = _option(None, "what starts the processes; ray for more than one worker")
    ray_address: str | None = _option(None, "join this Ray cluster (HOST:PORT or auto) and start none")
    device: Literal["auto", "cuda", "cpu"] = _option("auto", "auto takes a GPU if there is one")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option("auto", "auto: 16 bits on a GPU, 32 on a CPU")
    quantization: Literal["fp8", "int8", "int4", "nvfp4", "fp8-residual"] | None = _option(
        None, "quantize a 16-bit checkpoint as it loads; a quantized one needs no flag"
    )
    quantize_head: bool = _option(False, "let --quantization cover the output head too")
    quantize_activations: Literal["auto", "on", "off"] = _option(
        "auto", "8-bit activations for W8A8 formats: where that is faster, in every step, or never"
    )
    kv_cache_dtype: Literal["auto", "fp8", "int8", "k8v4", "int4"] = _option("auto", "auto is the model's dtype")
    key_cache_dtype: Literal["auto", "fp8", "int8", "int4"] | None = _option(None, "for keys, over --kv-cache-dtype")
    value_cache_dtype: Literal["auto", "fp8", "int8", "int4"] | None = _option(None, "the same for values")
    kv_cache_group_size: Literal[32, 64, 128, 256] = _option(128, "channels that share a scale, at most a head's")
    kv_cache_8bit_layers: str | None = _option(None, "layers that hold int8 in place of int4, such as 0,-1")
    rotate_keys: bool = _option(True, "centre and rotate keys before they are quantized")
    kv_cache_tokens: int | None = _option(None, "size of the cache; by default, what fits in memory")
    host_cache_gib: float = _option(0.0, "host memory for each rank's evicted prefixes", most=2**20, zero=True)
    page_size: Literal[16, 32, 64, 128, 256] = _option(128, "tokens in a page of the cache")
    max_model_len: int | None = _option(None, "most tokens in a prompt and its answer; by default, the model's")
    max_num_seqs: int = _option(256, "most requests that run at once", most=16384)
    max_num_batched_tokens: int = _option(8192, "most tokens in one step", most=2**18)
    gpu_memory_utilization: float = _option(0.92, "share of each GPU's memory to take", most=1)
    enable_prefix_caching: bool = _option(True, "reuse the cached pages of earlier prompts")
    enable_shared_attention: bool = _option(True, "read the pages that running requests share once for all of them")
    enforce_eager: bool = _option(False, "capture no CUDA graphs")
    steps_in_flight: Literal[1, 2] = _option(2, "2 prepares a step early; each further stage adds one")
    step_timeout: float | None = _option(
        None, "a fixed limit for a step or a silent process; by default it follows from the work", most=86400
    )
    recovery_timeout: float = _option(
        900.0, "seconds that requests wait for a replica to restart; 0 restarts none", most=86400, zero=True
    )
    load_format: Literal["auto", "dummy"] = _option("auto", "dummy makes random weights from config.json alone")
    skip_tokenizer_init: bool = _option(False, "load no tokenizer: prompts and answers are token ids")
    served_model_name: str | None = _option(None, "the name that clients know the model by; by default, MODEL")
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
        if not re.fullmatch(r"( *-?[0-9]{1,9} *(,|$))*", self.kv_cache_8bit_layers or ""):
            raise ConfigError("--kv-cache-8bit-layers takes numbers with commas between them, such as 0,-1.")

    @property
    def api_keys(self) -> tuple[str, ...]:
        return (self.api_key,) if isinstance(self.api_key, str) else self.api_key or ()

    @property
    def eight_bit_layers(self) -> list[int]:
        return [int(number) for number in (self.kv_cache_8bit_layers or "").split(",") if number]

    @property
    def parallel(self) -> ParallelLayout:
        sizes = self.tensor_parallel_size, self.data_parallel_size, self.pipeline_parallel_size
        return ParallelLayout(*sizes, self.enable_expert_parallel)

    @property
    def most_steps_in_flight(self) -> int:
        return self.steps_in_flight + self.pipeline_parallel_size - 1

    @property
    def silence_seconds(self) -> float:
        """How long a serving process may give no sign of life before its replica fails."""
        return self.step_timeout or SILENCE_SECONDS

    @property
    def start_silence_seconds(self) -> float:
        """The same while it starts, when imports and compilers can hold its interpreter for long."""
        return max(self.silence_seconds, START_SILENCE_SECONDS)

    @property
    def beat_seconds(self) -> float:
        """How often a worker or a controller gives a sign of life."""
        return min(1.0, self.silence_seconds / 4)

    @property
    def uses_ray(self) -> bool:
        if self.launcher:
            return self.launcher == "ray"
        return self.replicas * self.parallel.ranks > 1 or bool(self.ray_address)


@dataclass(frozen=True)
class ServerOptions:
    host: str = _option("127.0.0.1", "the address to listen on")
    port: int = _option(8000, "for HTTP; 0 picks one", most=65535, zero=True)
    grpc_port: int = _option(50051, "for gRPC; 0 picks one", most=65535, zero=True)
    ssl_certfile: str | None = _option(None, "serve both over TLS, with this PEM certificate chain")
    ssl_keyfile: str | None = _option(None, "its private key, unless that is in the same file")
    allowed_origins: tuple[str, ...] = _option((), "the web pages that may call, such as https://example.com, or *")
    max_queued_requests: int = _option(4096, "most requests that wait, beyond those that can run", zero=True)
    shutdown_timeout: float | None = _option(
        None, "seconds that open requests get after SIGTERM; 30, or 25 on Kubernetes and Slurm", most=86400, zero=True
    )
    tool_call_parser: (
        Literal[
            "hermes", "llama3_json", "openai", "qwen3_coder", "glm45", "deepseek_v3", "deepseek_v31", "kimi_k2", "none"
        ]
        | None
    ) = _option(None, "by default, from the template")
    reasoning_parser: (
        Literal["qwen3", "deepseek_r1", "openai_gptoss", "glm45", "deepseek_v3", "kimi_k2", "none"] | None
    ) = _option(None, "by default, from the template")

    def __post_init__(self) -> None:
        _check_numbers(self)
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile.")


def check_api_key(key: str | None) -> None:
    """An empty one, as from a shell variable that is not set, must not leave a server open."""
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]{1,1024}", key)):
        raise ConfigError("api_key must be 1 to 1024 ASCII letters, digits and signs, with no spaces.")


def _refuse_placeholder(key: str) -> None:
    """A variable that nothing has filled in would be a key that anyone can guess."""
    if _PLACEHOLDER.search(key):
        raise ConfigError("api_key looks like a variable that was not filled in. Put the key in HOCKET_API_KEY.")


def plain_option(name: str, value: Any) -> Any:
    """torch.float16 and "half" are both common, and so is a list of layers."""
    if name == "kv_cache_8bit_layers" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    text = str(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(text, text) if name == "dtype" else value


def parse_options(model: str | os.PathLike[str], **options: Any) -> EngineOptions:
    if unknown := options.keys() - EngineOptions.__dataclass_fields__:
        raise ConfigError(f"Unknown option {min(unknown)}. See `hocket serve --help` for those that exist.")
    plain = {name: plain_option(name, value) for name, value in options.items()}
    try:
        return msgspec.convert({"model": os.fspath(model), **plain}, EngineOptions)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error).replace("$.", "")) from None
