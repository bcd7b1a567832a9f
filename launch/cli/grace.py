"""How long a server may drain. Whatever sent the SIGTERM follows it with a SIGKILL, which cuts streams in silence."""

from collections.abc import Mapping

USUAL_SECONDS = 30
SCHEDULED_SECONDS = 25  # By default, Kubernetes and Slurm kill after 30 s.
RAY_JOB_STOP_SECONDS = 3  # Ray's default for RAY_JOB_STOP_WAIT_TIME_S
ERROR_SECONDS = 1.5  # for the error events to leave before Ray kills


def drain_seconds(shutdown_timeout: float | None, environment: Mapping[str, str]) -> float:
    seconds = shutdown_timeout
    if seconds is None:
        scheduled = "KUBERNETES_SERVICE_HOST" in environment or "SLURM_JOB_ID" in environment
        seconds = SCHEDULED_SECONDS if scheduled else USUAL_SECONDS
    # Ray sets this variable for a job's entrypoint. A job's time to stop is known, so it also bounds the option.
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in environment:
        setting = environment.get("RAY_JOB_STOP_WAIT_TIME_S", "")
        until_kill = int(setting) if setting.isdecimal() else RAY_JOB_STOP_SECONDS
        seconds = min(seconds, max(0, until_kill - ERROR_SECONDS))
    return seconds
