"""A server ends its streams itself, before whatever stops it sends SIGKILL."""

import pytest
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

from hocket.launch.cli.grace import drain_seconds

RAY_JOB = {RAY_JOB_CONFIG_JSON_ENV_VAR: "{}"}


@pytest.mark.parametrize(
    ("option", "environment", "seconds"),
    [
        (None, {}, 30),
        (None, {"SLURM_JOB_ID": "7"}, 25),
        (None, {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}, 25),
        (300, {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}, 300),
        (0, {}, 0),
        (300, RAY_JOB, 1.5),
        (None, RAY_JOB | {"RAY_JOB_STOP_WAIT_TIME_S": "45"}, 30),
        (None, RAY_JOB | {"RAY_JOB_STOP_WAIT_TIME_S": "1"}, 0),
    ],
)
def test_the_drain_ends_before_the_kill(option, environment, seconds):
    assert drain_seconds(option, environment) == seconds
