"""What quantized weights should be: by each format's own tool, which wrote the fixtures, or by plain torch."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from hocket import ConfigError
from support.checkpoints import edited
from support.oracle import generate

FIXTURES = {
    path.parent.name: path.parent for path in sorted(Path(__file__).parents[1].glob("fixtures/*/model.safetensors"))
}
SMALL = dict(skip_tokenizer_init=True, max_num_seqs=2, max_num_batched_tokens=16, max_model_len=64, kv_cache_tokens=128)
# fmt: off
TABLES = {
    "e2m1": [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
    "fp4": [sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    "nf4": [
        -1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
        0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1,
    ],
}
# fmt: on


def expected(name):
    """A prompt's ids, and transformers' [tokens, vocabulary] logprobs in float32 after each, on the tool's values."""
    tensors = load_file(FIXTURES[name] / "expected.bin")
    return tensors["prompt"].tolist(), tensors["logprobs"]


def projections(name):
    """By quantized module: signs for its outputs and then its inputs, and the tool's `W @ right`, then `left @ W`."""
    tensors = load_file(FIXTURES[name] / "expected.bin")
    modules = [key.removesuffix(":signs") for key in tensors if key.endswith(":signs")]
    return {module: (tensors[f"{module}:signs"].double(), tensors[f"{module}:products"].double()) for module in modules}


class DictModule:
    """A `Module` over loaded tensors, which notes the names that it has accounted for."""

    def __init__(self, tensors, name, outputs, inputs, expert=None):
        self.tensors, self.name, self.outputs, self.inputs, self.expert = tensors, name, outputs, inputs, expert
        self.used = set()

    def has(self, suffix):
        return f"{self.name}.{suffix}" in self.tensors

    def get(self, suffix, dtypes, *shapes):
        name = f"{self.name}.{suffix}"
        if name not in self.tensors:
            raise ConfigError(f"lacks {name}")
        tensor = self.tensors[name] if self.expert is None else self.tensors[name][self.expert]
        if tensor.dtype not in dtypes or (shapes and tuple(tensor.shape) not in shapes):
            raise ConfigError(f"{name} is {tensor.dtype} {list(tensor.shape)}")
        self.used.add(name)
        return tensor

    def skip(self, *suffixes):
        self.used.update(f"{self.name}.{suffix}" for suffix in suffixes)


def dequantize(stored, outputs, inputs):
    """[outputs, inputs] in float64."""
    scheme, codes = stored.scheme, stored.codes.take(range(outputs), range(inputs), torch.device("cpu"))
    groups = torch.arange(inputs) // (scheme.group or inputs) if stored.groups is None else stored.groups

    def spread(numbers):
        rows = torch.arange(outputs) // (scheme.span if len(numbers) > 1 else outputs)
        return numbers.double()[rows][:, groups]

    if scheme.code in TABLES:
        values = torch.tensor(TABLES[scheme.code], dtype=torch.float64)[codes.long()]
    elif scheme.code == "fp8":
        values = codes.view(torch.float8_e4m3fn).double()
    elif scheme.zero == "float":
        return spread(stored.scales) * codes + spread(stored.zeros)
    else:
        values = codes.double() - (spread(stored.zeros) if scheme.zero else 2 ** (stored.codes.bits - 1))
    return stored.gain * spread(stored.scales) * values


def logprob_errors(llm, prompt, logprobs):
    """At each position, the mean error of the likeliest tokens: [tokens] from the whole prompt, and [2] from steps of
    one token, which take other kernels. The prompt has over 16 tokens, and is new to the engine."""
    (whole,) = generate(llm, [prompt], max_tokens=1, prompt_logprobs=20, logprobs=20)
    first, later = (generate(llm, [prompt[:count]], max_tokens=1, logprobs=20)[0] for count in (1, 17))
    assert later.num_cached_tokens == 16
    entries = [*whole.prompt_logprobs[1:], *(result.outputs[0].logprobs[0] for result in (whole, first, later))]
    errors = [
        (torch.tensor([value.logprob for value in entry.values()]) - row[list(entry)]).abs().mean()
        for entry, row in zip(entries, [*logprobs, logprobs[0], logprobs[16]], strict=True)
    ]
    return torch.stack(errors).split([len(prompt), 2])


def assert_gives(llm, prompt, logprobs, tolerance=1e-4, rerouted=False, gemv_error=0):
    """With coarse activations a router may break a near tie the other way, so `rerouted` excuses a few positions.
    `gemv_error` is added for steps of one token, and for the prompt's last position, whose head sees one row."""
    together, alone = logprob_errors(llm, prompt, logprobs)
    assert together.isfinite().all() and alone.isfinite().all()
    together[-1] -= gemv_error
    alone -= gemv_error
    assert (together > tolerance).sum() <= 3 * rerouted and (alone > tolerance).sum() <= rerouted, (together, alone)


def rounded(weight, kind, scale_dtype=torch.bfloat16):
    """The nearest weights that --quantization `kind` can hold."""
    largest, inputs = weight.abs().amax(-1, keepdim=True), weight.shape[-1]
    if kind == "int8":
        return (weight / (largest / 127)).round() * (largest / 127)
    if kind.startswith("fp8"):  # With four more bits of mantissa, FP8 has as many as bfloat16.
        step = largest / 448
        return (weight / step).to(torch.float8_e4m3fn if kind == "fp8" else torch.bfloat16).float() * step
    size = 128 if kind == "int4" else 16
    groups = F.pad(weight, (0, -inputs % size)).unflatten(-1, (-1, size))
    if kind == "int4":
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        step = ((high - low) / 15).to(scale_dtype).float()
        zero = (-low / step).round()
        groups = (((groups / step).round() + zero).clamp(0, 15) - zero) * step
    else:
        gain, table = largest[..., None] / 6 / 448, torch.tensor(TABLES["e2m1"])
        step = (groups.abs().amax(-1, keepdim=True) / 6 / gain).to(torch.float8_e4m3fn).float() * gain
        groups = table[((groups / step)[..., None] - table).abs().argmin(-1)] * step
    return groups.flatten(-2)[..., :inputs].contiguous()


def is_projection(name, tensor):
    return tensor.ndim > 1 and ".layers." in name and not name.endswith((".gate.weight", "router.layer.weight"))


def write_rounded(source, folder, kind, head=False, dtype=torch.float32):
    """A plain checkpoint with the values that an engine in `dtype` should make of `source` as it loads."""
    tensors = {name: tensor.to(dtype).float() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
    for name, tensor in tensors.items():
        if is_projection(name, tensor) or (head and name == "lm_head.weight"):
            tensors[name] = rounded(tensor, kind, dtype if dtype.itemsize == 2 else torch.bfloat16)
    save_file(tensors, edited(source, folder, tie_word_embeddings=False) / "model.safetensors", dict(format="pt"))
    return folder
