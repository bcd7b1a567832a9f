"""Starts the engine: a supervisor for each replica, and one front end in this process."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

from hocket.launch.supervisor import Supervisor
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from hocket.runtime.model.checkpoint import Checkpoint, open_checkpoint, warn_of_unused_drafter
from hocket.runtime.model.sharding import shard_model
from hocket.runtime.options import EngineOptions
from hocket.runtime.protocol.deployment import Deployment, Job
from hocket.runtime.protocol.frontend_messages import Ready
from hocket.runtime.protocol.network import describe_transports

log = logging.getLogger("hocket")


@contextlib.contextmanager
def start_engine(
    options: EngineOptions, checkpoint: Checkpoint | None = None, job: Job = "serve"
) -> Iterator[Frontend]:
    """Yields a front end whose replicas are all ready, and ends their processes afterwards.

    A replica that fails while it starts is an error. One that fails later is restarted by its supervisor.
    """
    if checkpoint is None:
        checkpoint = open_checkpoint(options)
    # The options are sent to other processes, which have no use for the API key.
    options = dataclasses.replace(options, api_key=None)
    # This raises for a layout that the model does not allow, before any process has started.
    shard_model(checkpoint.shape, options.parallel)

    supervisors: list[Supervisor] = []
    try:
        with ThreadPoolExecutor(options.replicas) as pool, contextlib.ExitStack() as on_error:
            # Leaving the pool waits for its threads, so after an error the replicas must be stopped first.
            on_error.callback(_stop_replicas, supervisors)
            for index in range(options.replicas):
                deployment = Deployment(
                    options=options,
                    shape=checkpoint.shape,
                    weights=checkpoint.weights,
                    key=secrets.token_bytes(32),
                    speculation=checkpoint.speculation if job == "serve" else None,
                    job=job,
                    replica=index,
                    uses_grpc=options.replicas > 1,
                )
                supervisors.append(Supervisor(deployment))
            # The tokenizer loads while the replicas' processes start.
            tokenizer = None
            if not options.skip_tokenizer_init:
                tokenizer = Tokenizer(checkpoint.tokenizer_folder, checkpoint.chat_template)
            ready_messages = _wait_until_ready(supervisors, pool)
            on_error.pop_all()

        frontend = Frontend(options, checkpoint, tokenizer, ready_messages)
        with contextlib.closing(frontend):
            for supervisor in supervisors:
                supervisor.serve(frontend)
            _log_startup(frontend)
            yield frontend
    finally:
        _stop_replicas(supervisors)


def _wait_until_ready(supervisors: list[Supervisor], pool: ThreadPoolExecutor) -> list[Ready]:
    """Raises as soon as any replica fails. Only the first replica shows a progress bar."""
    starts = [pool.submit(supervisor.attach, quiet=index > 0) for index, supervisor in enumerate(supervisors)]
    for start in as_completed(starts):
        start.result()
    return [start.result() for start in starts]


def _stop_replicas(supervisors: list[Supervisor]) -> None:
    """All are told to end before any is waited for, since each may take seconds."""
    for supervisor in supervisors:
        supervisor.dismiss()
    for supervisor in supervisors:
        supervisor.join()


def _log_startup(frontend: Frontend) -> None:
    """Says what has started, and warns where that is less than the user may expect."""
    options = frontend.options
    plan = frontend.ready.plan
    workers = frontend.ready.workers

    ranks = f"{len(workers)} ranks" if len(workers) > 1 else "1 rank"
    if options.replicas > 1:
        ranks = f"{options.replicas} replicas of {ranks}"
    if plan.cache_tokens:
        capacity = f"{plan.cache_tokens} tokens of cache"
        length_limited_by = "The cache"
    else:  # An embedding model has no KV cache.
        capacity = f"texts of {plan.max_model_len} tokens"
        length_limited_by = "--max-num-batched-tokens"
    log.info("%s: %s on %s, %s, %s", options.model, ranks, workers[0].device, plan.dtype, capacity)

    speculation = frontend.checkpoint.speculation
    if speculation and plan.drafter:
        how_many = f"{'up to' if speculation.adaptive else 'exactly'} {speculation.max_drafts}"
        log.info("Speculative decoding: %s, with %s drafts a step.", speculation.spec.method, how_many)
    if plan.no_drafter_reason:
        warn_of_unused_drafter(plan.no_drafter_reason)
    if left_out := frontend.checkpoint.left_out:
        log.warning("Only the text model is loaded, without the checkpoint's %s.", " and ".join(left_out))
    if plan.num_slots < min(options.max_num_seqs, options.max_num_batched_tokens):
        log.warning("The memory holds the states of only %d requests at once.", plan.num_slots)
    _log_topology(frontend.ready)

    max_len = frontend.max_model_len
    model_len = frontend.checkpoint.shape.usual_length
    if max_len < model_len and not options.max_model_len:
        log.warning("%s limits a request to %d tokens, of the model's %d.", length_limited_by, max_len, model_len)


def _log_topology(ready: Ready) -> None:
    """Says where a replica's ranks run, and how they communicate."""
    ranks_by_node: dict[str, list[str]] = {}
    for worker in ready.workers:
        ranks_by_node.setdefault(worker.node, []).append(str(worker.rank))
    if len(ranks_by_node) > 1:
        for node, ranks in ranks_by_node.items():
            log.info("Ranks on node %s: %s", node, ", ".join(ranks))

    first_worker = ready.workers[0]
    on_gpus = first_worker.kind == "cuda"
    if on_gpus and first_worker.ranks_on_device > 1:
        log.warning("There are more ranks than GPUs, so ranks take turns on one. This is for testing, and is slow.")
    if on_gpus and len(ready.workers) > 1:
        log.info("%s", describe_transports(ready.transports))
    if ready.unmapped:
        log.warning("Short steps are summed by NCCL, which is slower than hocket's own way: %s.", ready.unmapped)
