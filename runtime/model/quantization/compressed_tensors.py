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
_STRATEGIES = {
    ("int", 4): ("tensor", "channel", "group"),
    ("int", 8): ("tensor", "channel", "group"),
    ("float", 4): ("tensor_group", "group"),
    ("float", 8): ("tensor", "channel", "block"),
}
_CLASSES = {"Linear": (PROJECTIONS, DELICATE, ROUTERS, HEAD), "Embedding": (EMBEDDING,)}


def compressed_tensors(config: ConfigFile) -> Rules | None:
    if config.get("sparsity_config", dict, None) and config.values["sparsity_config"].get("format") != "dense":
        absent(config, "sparsity_config")
    groups = [group for group in sections(config, "config_groups").values() if group.values.get("weights")]
    if not groups and config.values.get("kv_cache_scheme"):
        return None
    if not groups:
        raise ConfigError(
            f"{config.name} quantizes no weights, which is not supported. Use the unquantized checkpoint."
        )
    targets: dict[str, Scheme] = {}
    for group in groups:
        choice(group if group.values.get("format") else config, "format", _FORMATS)
        targets |= dict.fromkeys(group.get("targets", list[str]), _scheme(group))
    # The tool prefers a name to a regex, and a regex to a class.
    order = sorted(targets, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))
    rules: list[Rule] = [(name, targets[target]) for target in order for name in _CLASSES.get(target, (target,))]
    return Rules("compressed-tensors", rules, [*config.get("ignore", list[str], []), ROUTERS])


def _scheme(group: ConfigFile) -> Scheme:
    weights, reader = section(group, "weights"), "compressed-tensors"
    absent(weights, "dynamic")
    kind, bits = choice(weights, "type", ("int", "float"), "int"), choice(weights, "num_bits", (4, 8), 8)
    strategy = choice(weights, "strategy", _STRATEGIES[kind, bits])
    size = group_size(weights, "group_size") if strategy in ("group", "tensor_group") else 0
    inputs = group.get("input_activations", dict, {})
    activations = bits == 8 and not size and (inputs.get("type", "int"), inputs.get("num_bits")) == (kind, 8)
    if kind == "int":
        order = choice(weights, "actorder", (None, False, True, "group", "dynamic", "weight", "static"), None)
        symmetric, shuffled = weights.get("symmetric", bool, True), size > 0 and order in (True, "group", "dynamic")
        return Scheme(
            integer_code(bits),
            size,
            zero=None if symmetric else "integer",
            activations=activations and symmetric,
            shuffled=shuffled,
            reader=reader,
        )
    choice(weights, "symmetric", (True,), True)
    choice(weights, "actorder", (None, False, "weight", "static"), None)
    if bits == 4:
        choice(weights, "group_size", (16,) if strategy == "tensor_group" else (32,))
        return Scheme("e2m1", size, scale="e4m3" if size == 16 else "e8m0", reader=reader)
    if strategy == "block":
        choice(weights, "block_structure", ([128, 128], "128x128"))
        return Scheme("fp8", 128, 128, "32", activations=activations, reader="fp8")
    return Scheme("fp8", activations=activations, reader="fp8")
