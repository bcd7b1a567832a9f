"""`hocket bench comm`: starts ranks as a replica would, and has them check and time their collectives."""

import argparse
import dataclasses
import logging
import secrets

import hocket
from hocket.launch.bench.comm.results import Measured
from hocket.launch.bench.report.publish import publish
from hocket.launch.bench.report.report import Figure, add_output_flag, output_name
from hocket.launch.cli.flags import add_option_flags
from hocket.launch.launchers.launcher import attach, launch
from hocket.runtime.engine.connections import FRONTEND, WorkerConnections
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.qwen import qwen3_moe
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import MOST_RANKS, parse_options
from hocket.runtime.planning.planner import choose_dtype
from hocket.runtime.protocol.deployment import Deployment
from hocket.runtime.protocol.network import describe_transports
from hocket.runtime.protocol.worker_messages import JobResult

log = logging.getLogger("hocket")
LAYERS = 4
HEADS = 32
_OPTIONS = ("launcher", "ray_address", "device")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="how many ranks to start")
    parser.add_argument("--hidden-size", type=int, metavar="N", help="numbers a token; 4096, or 256 with --device cpu")
    parser.add_argument("--max-tokens", type=int, default=8192, metavar="N", help="the largest size (default: 8192)")
    add_option_flags(parser, _OPTIONS)
    add_output_flag(parser)


def _shape(hidden_size: int, num_ranks: int, max_tokens: int) -> ModelShape:
    """Returns a model of a few layers, in the proportions of Qwen3-235B-A22B."""
    config = {
        "vocab_size": 4096,
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "moe_intermediate_size": 3 * hidden_size // 8,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 4,
        "head_dim": min(128, hidden_size // 16),
        "num_experts": max(128, num_ranks),
        "num_experts_per_tok": 8,
        "max_position_embeddings": max_tokens,
        "rope_theta": 1e6,
    }
    return qwen3_moe(ConfigFile("The benchmark's model", config))


def run(arguments: argparse.Namespace) -> None:
    num_ranks = arguments.gpus
    max_tokens = arguments.max_tokens
    hidden_size = arguments.hidden_size
    if hidden_size is None:
        hidden_size = 256 if arguments.device == "cpu" else 4096
    if not 2 <= num_ranks <= MOST_RANKS:
        raise ConfigError(f"--gpus must be from 2 to {MOST_RANKS}, not {num_ranks}.")
    if not 128 <= hidden_size <= 16384 or hidden_size % 128:
        raise ConfigError(f"--hidden-size must be a multiple of 128 up to 16384, not {hidden_size}.")
    if not 16 <= max_tokens <= 65536:
        raise ConfigError(f"--max-tokens must be from 16 to 65536, not {max_tokens}.")
    options = parse_options("The benchmark's model", **{name: getattr(arguments, name) for name in _OPTIONS})
    options = dataclasses.replace(
        options, data_parallel_size=num_ranks, max_num_batched_tokens=max_tokens, load_format="dummy"
    )
    output = output_name(arguments)
    shape = _shape(hidden_size, num_ranks, max_tokens)
    deployment = Deployment(options=options, shape=shape, weights=None, key=secrets.token_bytes(32), job="bench comm")
    launcher = launch(deployment)
    try:
        channel, result = attach(launcher, deployment, JobResult)
        channel.close()
    finally:
        launcher.stop()
    measured = Measured.from_message(result)
    log.info("All %d results that the ranks checked were right.", measured.checks)
    if measured.hardware.kind == "cuda":
        log.info("%s", describe_transports(measured.transports))
    for note in measured.notes:
        log.warning("%s", note)
    settings = {
        "gpus": num_ranks,
        "hidden_size": hidden_size,
        "max_tokens": max_tokens,
        "notes": measured.notes,
        "results_checked": measured.checks,
        "nccl_transports": measured.transports,
        "dtype": choose_dtype(shape, measured.hardware, options),
    }
    figures = [Figure(**timing._asdict()) for timing in measured.figures]
    publish(output, "comm", f"hocket {hocket.__version__}", measured.hardware, settings, figures)


def collect(connections: WorkerConnections) -> None:
    """The controller's job. It joins the ranks' results, and sends them to the command."""
    hardware = connections.hellos[0].hardware
    dtype = choose_dtype(connections.deployment.shape, hardware, connections.deployment.options)
    connections.join(dtype, peer_tokens=0)
    replies = [Measured.from_message(result) for result in connections.gather(JobResult).values()]
    notes = [note for reply in replies for note in reply.notes]
    if hardware.kind == "cuda" and max(connections.ranks_on_device) > 1:
        notes.append("Ranks take turns on one GPU, so these figures say nothing about the speed of several.")
    measured = Measured(
        hardware=hardware,
        figures=[timing for reply in replies for timing in reply.figures],
        notes=notes,
        checks=sum(reply.checks for reply in replies),
        transports=sorted({transport for reply in replies for transport in reply.transports}),
    )
    connections.send(FRONTEND, measured.to_message())
    while True:  # It raises when the front end leaves.
        connections.receive()
