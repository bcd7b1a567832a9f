"""hocket serves large language models on many GPUs. The names here are its public Python interface."""

import importlib
from typing import TYPE_CHECKING, Any

from hocket.runtime.errors import ConfigError, EngineError, HocketError, OverloadedError, RequestError
from hocket.runtime.outputs import (
    CompletionOutput,
    Delta,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    RerankResult,
    ScoringOutput,
    ScoringRequestOutput,
    Usage,
)
from hocket.runtime.prompts import TextPrompt, TokensPrompt
from hocket.runtime.sampling_params import SamplingParams
from hocket.runtime.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from hocket.launch.async_llm import AsyncLLM
    from hocket.launch.llm import LLM
    from hocket.runtime.rpc.client import AsyncClient, Client

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncLLM",
    "Client",
    "CompletionOutput",
    "ConfigError",
    "Delta",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineError",
    "HocketError",
    "Logprob",
    "OverloadedError",
    "RequestError",
    "RequestOutput",
    "RerankResult",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Usage",
]
_LAZY = {
    "LLM": "hocket.launch.llm",
    "AsyncLLM": "hocket.launch.async_llm",
    "Client": "hocket.runtime.rpc.client",
    "AsyncClient": "hocket.runtime.rpc.client",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'hocket' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
