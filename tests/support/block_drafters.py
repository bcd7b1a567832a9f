"""Tiny DFlash and DSpark drafters that their reference implementations wrote, and the target that they all draft for.

tests/fixtures/writers/block_drafters.py makes them. The target and the drafters favour the same four tokens, so some
drafts are accepted and some rejected, at any temperature.
"""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from support.checkpoints import byte_level_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures" / "block-drafters"
TARGET = FIXTURES / "target"  # A Qwen3 of four layers, with the vocabulary of the other tiny models and no tokenizer.
BLOCK_DRAFTERS = ("dflash", "dspark", "speculators-dflash", "speculators-dspark", "speculators-dspark-pruned")


def block_drafter(name, folder):
    """Returns the target's folder, with a tokenizer, and a speculative_config. It writes into `folder`."""
    target = shutil.copytree(TARGET, folder / "target", dirs_exist_ok=True)
    byte_level_tokenizer().save_pretrained(target)
    return target, {"model": str(drafter_folder(name, folder))}


def drafter_folder(name, scratch):
    return _native_dspark(scratch / name) if name == "dspark" else FIXTURES / name


def _native_dspark(folder):
    """The DSpark that `speculators` wrote, laid out as DeepSeek publishes its own.

    That config is flat, and names the layers whose output is read. The files hold copies of the embedding and the head.
    """
    source = FIXTURES / "speculators-dspark"
    shutil.copytree(source, folder, dirs_exist_ok=True)
    wrapper = json.loads((source / "config.json").read_text())
    kept = ("block_size", "mask_token_id", "markov_rank", "markov_head_type", "enable_confidence_head")
    config = wrapper["transformer_layer_config"] | {key: wrapper[key] for key in kept}
    config |= dict(architectures=["Qwen3DSparkModel"], num_target_layers=4, target_layer_ids=[0, 2])
    (folder / "config.json").write_text(json.dumps(config))

    target = load_file(TARGET / "model.safetensors")
    copies = {"embed_tokens.weight": target["model.embed_tokens.weight"], "lm_head.weight": target["lm_head.weight"]}
    save_file(load_file(source / "model.safetensors") | copies, folder / "model.safetensors")
    return folder
