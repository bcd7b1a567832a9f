"""Engines on a CPU in any layout, without the seconds that each process spends on its imports."""

import contextlib
from unittest import mock

from support import collectives
from support.threads import threaded_llm


@contextlib.contextmanager
def cpu_llm(model, **options):
    """An LLM whose ranks are threads. They talk over gloo, or in memory where there are pipeline stages."""
    if options.get("pipeline_parallel_size", 1) == 1:
        with threaded_llm(model, **options) as llm:
            yield llm
        return
    with (
        mock.patch.object(collectives, "plan_with_graphs", collectives.make_plan),  # Keep the CPU's own plan.
        collectives.recorded_llm(model, **options) as (llm, _),
    ):
        yield llm
