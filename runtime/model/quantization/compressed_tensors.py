"""Reads the config of compressed-tensors, which llmcompressor writes."""

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, absent, choice
from hocket.runtime.model.quantization.fields import group_size, integer_code, section, sections
from hocket.runtime.model.quantization.rules import DELICATE, EMBEDDING, HEAD, PROJECTIONS, ROUTERS, Rule, Rules
from hocket.runtime.model.quantization.schemes import Scheme

_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
# For each type and number of bits, the supported ways of sharing scales.
_STRATEGIES = {
    ("int", 4): ("tensor", "channel", "group"),
    ("int", 8): ("tensor", "channel", "group"),
    ("float", 4): ("tensor_group", "group"),
    ("float", 8): ("tensor", "channel", "block"),
}
# A target may be the name of a torch class. These are the patterns that each stands for.
_CLASSES = {"Linear": (PROJECTIONS, DELICATE, ROUTERS, HEAD), "Embedding": (EMBEDDING,)}
_READER = "compressed-tensors"


def compressed_tensors(config: ConfigFile) -> Rules | None:
    sparsity = config.get("sparsity_config", dict, None)
    if sparsity and sparsity.get("format") != "dense":
        absent(config, "sparsity_config")
    groups = [group for group in sections(config, "config_groups").values() if group.values.get("weights")]
    if not groups and config.values.get("kv_cache_scheme"):
        return None
    if not groups:
        raise ConfigError(
            f"{config.name} quantizes no weights, which is not supported. Use the unquantized checkpoint."
        )
    schemes: dict[str, Scheme] = {}
    for group in groups:
        choice(group if group.values.get("format") else config, "format", _FORMATS)
        schemes |= dict.fromkeys(group.get("targets", list[str]), _scheme(group))
    # The tool prefers a name to a regex, and a regex to a class.
    by_precedence = sorted(schemes, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))
    rules: list[Rule] = []
    for target in by_precedence:
        rules += [(pattern, schemes[target]) for pattern in _CLASSES.get(target, (target,))]
    return Rules(tool="compressed-tensors", rules=rules, skipped=[*config.get("ignore", list[str], []), ROUTERS])


def _scheme(group: ConfigFile) -> Scheme:
    weights = section(group, "weights")
    absent(weights, "dynamic")
    number_type = choice(weights, "type", ("int", "float"), "int")
    bits = choice(weights, "num_bits", (4, 8), 8)
    strategy = choice(weights, "strategy", _STRATEGIES[number_type, bits])
    size = group_size(weights, "group_size") if strategy in ("group", "tensor_group") else 0
    inputs = group.get("input_activations", dict, {})
    inputs_match = inputs.get("type", "int") == number_type and inputs.get("num_bits") == 8
    is_w8a8 = bits == 8 and not size and inputs_match
    if number_type == "int":
        return _integer_scheme(weights, bits, size, is_w8a8)

    choice(weights, "symmetric", (True,), True)
    choice(weights, "actorder", (None, False, "weight", "static"), None)
    if bits == 4:  # NVFP4 has groups of 16, and MXFP4 of 32.
        choice(weights, "group_size", (16,) if strategy == "tensor_group" else (32,))
        return Scheme("e2m1", group=size, scale="e4m3" if size == 16 else "e8m0", reader=_READER)
    if strategy == "block":
        choice(weights, "block_structure", ([128, 128], "128x128"))
        return Scheme("fp8", group=128, span=128, scale="32", activations=is_w8a8, reader="fp8")
    return Scheme("fp8", activations=is_w8a8, reader="fp8")


def _integer_scheme(weights: ConfigFile, bits: int, size: int, is_w8a8: bool) -> Scheme:
    act_order = choice(weights, "actorder", (None, False, True, "group", "dynamic", "weight", "static"), None)
    symmetric = weights.get("symmetric", bool, True)
    return Scheme(
        integer_code(bits),
        group=size,
        zero=None if symmetric else "integer",
        activations=is_w8a8 and symmetric,
        shuffled=size > 0 and act_order in (True, "group", "dynamic"),
        reader=_READER,
    )
