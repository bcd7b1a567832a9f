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
LAYERS, HEADS = 4, 32
_OPTIONS = ("launcher", "ray_address", "device")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="how many ranks to start")
    parser.add_argument("--hidden-size", type=int, metavar="N", help="numbers a token; 4096, or 256 with --device cpu")
    parser.add_argument("--max-tokens", type=int, default=8192, metavar="N", help="the largest size (default: 8192)")
    add_option_flags(parser, _OPTIONS)
    add_output_flag(parser)


def _shape(hidden: int, ranks: int, tokens: int) -> ModelShape:
    """A few layers in the proportions of Qwen3-235B-A22B."""
    values = dict(
        vocab_size=4096, hidden_size=hidden, intermediate_size=3 * hidden, moe_intermediate_size=3 * hidden // 8,
        num_hidden_layers=LAYERS, num_attention_heads=HEADS, num_key_value_heads=4, head_dim=min(128, hidden // 16),
        num_experts=max(128, ranks), num_experts_per_tok=8, max_position_embeddings=tokens, rope_theta=1e6,
    )  # fmt: skip
    return qwen3_moe(ConfigFile("The benchmark's model", values))


def run(arguments: argparse.Namespace) -> None:
    ranks, tokens = arguments.gpus, arguments.max_tokens
    hidden = (256 if arguments.device == "cpu" else 4096) if arguments.hidden_size is None else arguments.hidden_size
    if not 2 <= ranks <= MOST_RANKS:
        raise ConfigError(f"--gpus must be from 2 to {MOST_RANKS}, not {ranks}.")
    if not 128 <= hidden <= 16384 or hidden % 128:
        raise ConfigError(f"--hidden-size must be a multiple of 128 up to 16384, not {hidden}.")
    if not 16 <= tokens <= 65536:
        raise ConfigError(f"--max-tokens must be from 16 to 65536, not {tokens}.")
    options = parse_options("The benchmark's model", **{name: getattr(arguments, name) for name in _OPTIONS})
    options = dataclasses.replace(options, data_parallel_size=ranks, max_num_batched_tokens=tokens, load_format="dummy")
    output, shape = output_name(arguments), _shape(hidden, ranks, tokens)
    deployment = Deployment(options, shape, None, secrets.token_bytes(32), "bench comm")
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
    settings = dict(gpus=ranks, hidden_size=hidden, max_tokens=tokens, notes=measured.notes)
    settings |= dict(results_checked=measured.checks, nccl_transports=measured.transports)
    settings["dtype"] = choose_dtype(shape, measured.hardware, options)
    figures = [Figure(**timing._asdict()) for timing in measured.figures]
    publish(output, "comm", f"hocket {hocket.__version__}", measured.hardware, settings, figures)


def collect(connections: WorkerConnections) -> None:
    """The controller's job."""
    first, options = connections.hellos[0].hardware, connections.deployment.options
    connections.join(choose_dtype(connections.deployment.shape, first, options), 0)
    replies = [Measured.from_message(result) for result in connections.gather(JobResult).values()]
    notes = [note for reply in replies for note in reply.notes]
    if first.kind == "cuda" and max(connections.sharers) > 1:
        notes.append("Ranks take turns on one GPU, so these figures say nothing about the speed of several.")
    measured = Measured(
        hardware=first,
        figures=[row for reply in replies for row in reply.figures],
        notes=notes,
        checks=sum(reply.checks for reply in replies),
        transports=sorted({transport for reply in replies for transport in reply.transports}),
    )
    connections.send(FRONTEND, measured.to_message())
    while True:  # It raises when the front end leaves.
        connections.receive()
