"""`hocket run-batch`: answers a file of requests in OpenAI's batch format."""

import argparse
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

import hocket
from hocket.launch.batch.files import InputLine, OutputFile, count_requests, open_output, read_requests
from hocket.launch.cli.event_loop import run_until_sigterm
from hocket.launch.cli.flags import add_engine_flags, add_flag_group, engine_options
from hocket.launch.engine import start_engine
from hocket.runtime.frontend.frontend import Frontend
from hocket.runtime.options import EngineOptions, ServerOptions

log = logging.getLogger("hocket")
_PARSER_OPTIONS = ("tool_call_parser", "reasoning_parser")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    parser.add_argument("-i", "--input-file", required=True, metavar="FILE", help="one request on each line, as JSON")
    output_help = "one result on each line; an interrupted run resumes from this file"
    parser.add_argument("-o", "--output-file", required=True, metavar="FILE", help=output_help)
    parser_options = [field for field in dataclasses.fields(ServerOptions) if field.name in _PARSER_OPTIONS]
    add_flag_group(parser, "chat options", parser_options)


def run(arguments: argparse.Namespace) -> None:
    options = engine_options(arguments)
    server = ServerOptions(**{name: getattr(arguments, name) for name in _PARSER_OPTIONS})
    # Both files are tried first, so that a mistake does not wait for the model to load.
    num_requests = count_requests(arguments.input_file)
    with (
        contextlib.closing(read_requests(arguments.input_file, options.model)) as requests,
        open_output(arguments.output_file) as output,
    ):
        first_request = output.resume(requests)
        if first_request:
            if output.num_results:
                log.info("Resuming after %d results.", output.num_results)
            remaining = itertools.chain([first_request], requests)
            with start_engine(options) as frontend:
                run_until_sigterm(_run_requests(frontend, options, server, remaining, output, num_requests))
        log.info("%s has %d results, of which %d are errors.", output.path, output.num_results, output.num_errors)


async def _run_requests(
    frontend: Frontend,
    options: EngineOptions,
    server: ServerOptions,
    requests: Iterable[InputLine],
    output: OutputFile,
    num_requests: int | None,
) -> None:
    # The other commands start without importing these.
    from hocket.launch.batch.runner import BatchRunner
    from hocket.runtime.http.routes import application, detect_markup
    from hocket.runtime.service.service import Service

    model_name, *other_names = options.served_names
    service = Service(frontend, model_name, other_names=other_names)
    markup = detect_markup(service, server.reasoning_parser, server.tool_call_parser)
    routes = application(service, markup, hocket.__version__)

    # With `disable=None`, tqdm shows the bar only on a terminal.
    with tqdm(desc="Answering", unit="request", initial=output.num_results, total=num_requests, disable=None) as bar:

        def write(result: dict[str, Any]) -> None:
            output.write(result)
            bar.update()

        await BatchRunner(frontend, routes).run(requests, write)
