"""The errors that hocket raises on purpose. Each message is one line that names the cause."""


class HocketError(Exception):
    """The base class of all of hocket's errors."""


class ConfigError(HocketError, ValueError):
    """The checkpoint, the options or the hardware rule out starting."""


class RequestError(HocketError, ValueError):
    """One request is invalid. No other is affected."""


class ContextLengthError(RequestError):
    """The prompt does not fit into the model's context."""


class OverloadedError(RequestError):
    """The queue is full. The same request may be taken later."""


class EngineError(HocketError, RuntimeError):
    """The engine has failed, is closed or is shutting down."""


class NonFiniteError(EngineError):
    """The model gave a NaN or an infinity for one request. The engine goes on serving the others."""

    @classmethod
    def in_dtype(cls, dtype: str) -> "NonFiniteError":
        cause = "The checkpoint's weights are probably damaged."
        if dtype == "float16":
            cause = "Either float16 overflowed, which --dtype bfloat16 avoids, or the checkpoint's weights are damaged."
        return cls(f"The model's output for this request holds a NaN or an infinity. {cause}")
