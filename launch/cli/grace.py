"""How long a server may drain. Whatever sent the SIGTERM follows it with a SIGKILL, which cuts streams in silence."""

from collections.abc import Mapping

DEFAULT_SECONDS = 30
SCHEDULED_SECONDS = 25  # By default, Kubernetes and Slurm kill after 30 s.
RAY_JOB_STOP_SECONDS = 3  # This is Ray's default for RAY_JOB_STOP_WAIT_TIME_S.
ERROR_SECONDS = 1.5  # Streams that are cut short need this long to send their errors, before Ray kills the server.


def drain_seconds(shutdown_timeout: float | None, environment: Mapping[str, str]) -> float:
    """Returns how long open requests may run on after SIGTERM."""
    seconds = shutdown_timeout
    if seconds is None:
        under_a_scheduler = "KUBERNETES_SERVICE_HOST" in environment or "SLURM_JOB_ID" in environment
        seconds = SCHEDULED_SECONDS if under_a_scheduler else DEFAULT_SECONDS

    # A Ray job's time to stop is known exactly, so it also bounds --shutdown-timeout.
    is_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in environment
    if is_ray_job:
        setting = environment.get("RAY_JOB_STOP_WAIT_TIME_S", "")
        seconds_until_kill = int(setting) if setting.isdecimal() else RAY_JOB_STOP_SECONDS
        seconds = min(seconds, max(0, seconds_until_kill - ERROR_SECONDS))
    return seconds
