"""Wires the engine together: a supervisor for each replica, and a front end in this process."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

from hocket.launch.supervisor import Supervisor
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.checkpoint import Checkpoint, open_checkpoint
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.protocol.deployment import Deployment, Job
from hocket.runtime.protocol.network import describe_transports

log = logging.getLogger("hocket")


@contextlib.contextmanager
def start_engine(
    options: EngineOptions, checkpoint: Checkpoint | None = None, job: Job = "serve"
) -> Iterator[Frontend]:
    """Every replica must start. Only later failures are repaired."""
    checkpoint, options = checkpoint or open_checkpoint(options), dataclasses.replace(options, api_key=None)
    shard_model(checkpoint.shape, options.parallel)  # fails before any start
    supervisors: list[Supervisor] = []
    try:
        with ThreadPoolExecutor(options.replicas) as pool, contextlib.ExitStack() as on_error:
            on_error.callback(_stop, supervisors)
            for index in range(options.replicas):
                deployment = Deployment(
                    options=options,
                    shape=checkpoint.shape,
                    weights=checkpoint.weights,
                    key=secrets.token_bytes(32),
                    job=job,
                    replica=index,
                )
                supervisors.append(Supervisor(deployment))
            text = None if options.skip_tokenizer_init else Tokenizer(checkpoint.folder)
            starts = [pool.submit(each.attach, quiet=each is not supervisors[0]) for each in supervisors]
            for start in as_completed(starts):
                start.result()
            on_error.pop_all()
        with contextlib.closing(Frontend(options, checkpoint, text, [start.result() for start in starts])) as frontend:
            for supervisor in supervisors:
                supervisor.serve(frontend)
            _announce(frontend)
            yield frontend
    finally:
        _stop(supervisors)


def _stop(supervisors: list[Supervisor]) -> None:
    for supervisor in supervisors:
        supervisor.dismiss()
    for supervisor in supervisors:
        supervisor.join()


def _announce(frontend: Frontend) -> None:
    options, ready, model_length = frontend.options, frontend.ready, frontend.checkpoint.shape.usual_length
    plan, first = ready.plan, ready.workers[0]
    ranks = f"{len(ready.workers)} ranks" if len(ready.workers) > 1 else "1 rank"
    ranks = f"{options.replicas} replicas of {ranks}" if options.replicas > 1 else ranks
    room = f"{plan.cache_tokens} tokens of cache" if plan.cache_tokens else f"texts of {plan.max_model_len} tokens"
    log.info("%s: %s on %s, %s, %s", options.model, ranks, first.device, plan.dtype, room)
    if left_out := frontend.checkpoint.left_out:
        log.warning("Only the text model is loaded, without the checkpoint's %s.", " and ".join(left_out))
    if plan.rows < min(options.max_num_seqs, options.max_num_batched_tokens):
        log.warning("The memory holds the states of only %d requests at once.", plan.rows)
    if len(nodes := dict.fromkeys(worker.node for worker in ready.workers)) > 1:
        for node in nodes:
            log.info("Ranks on node %s: %s", node, ", ".join(str(w.rank) for w in ready.workers if w.node == node))
    if first.sharers > 1 and first.kind == "cuda":
        log.warning("There are more ranks than GPUs, so ranks take turns on one. This is for testing, and is slow.")
    if len(ready.workers) > 1 and first.kind == "cuda":
        log.info("%s", describe_transports(ready.transports))
    if ready.unmapped:
        log.warning("Short steps are summed by NCCL, which is slower than hocket's own way: %s.", ready.unmapped)
    if frontend.max_model_len < model_length and not options.max_model_len:
        cause = "The cache" if plan.cache_tokens else "--max-num-batched-tokens"
        log.warning("%s limits a request to %d tokens, of the model's %d.", cause, frontend.max_model_len, model_length)
