"""A full disk is named, however the failure that it causes looks."""

import errno
import os
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import constants

from hocket import ConfigError
from hocket.launch.launchers.ray.cluster import embedded_ray
from hocket.runtime.disks import explain_full_disk
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.options import EngineOptions

NO_SPACE = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
COMPILER_FAILED = subprocess.CalledProcessError(1, "gcc")


def filled(folder, free_blocks=0, free_files=1000):
    """Makes the disk of `folder` look full, and all others empty."""

    def statvfs(path):
        disk = SimpleNamespace(f_frsize=4096, f_blocks=10**6, f_bavail=10**6, f_files=1000, f_favail=1000)
        if path == folder:
            disk.f_bavail = free_blocks
            disk.f_favail = free_files
        return disk

    return mock.patch("os.statvfs", statvfs)


@pytest.mark.parametrize("lack", [dict(free_blocks=10), dict(free_blocks=10**6, free_files=0)], ids=["bytes", "files"])
def test_ray_is_not_started_on_a_full_disk(tmp_path, monkeypatch, lack):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "not made yet"))
    with filled(tmp_path, **lack), pytest.raises(ConfigError, match=r"not made yet.*full disk.*RAY_TMPDIR"):
        embedded_ray(num_ranks=1).__enter__()


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TMPDIR"])
def test_a_failure_that_does_not_say_why_gets_the_full_folder_once(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path))
    with filled(tmp_path):
        text = explain_full_disk(COMPILER_FAILED, "gcc failed")
        assert explain_full_disk(COMPILER_FAILED, text) == text
        assert explain_full_disk(ConfigError(), "Lower --tp.") == "Lower --tp."
    assert text.startswith(f"gcc failed. {tmp_path}") and text.count(str(tmp_path)) == 1 and variable in text


def test_where_no_disk_looks_full_only_an_error_that_says_so_gets_the_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with filled(None):
        assert explain_full_disk(COMPILER_FAILED, "gcc failed") == "gcc failed"
        assert str(tmp_path) in explain_full_disk(NO_SPACE, str(NO_SPACE))


def test_a_download_that_fills_the_disk_names_the_hubs_cache():
    with mock.patch("huggingface_hub.snapshot_download", side_effect=NO_SPACE), pytest.raises(ConfigError) as caught:
        open_checkpoint(EngineOptions("org/name"))
    assert f"{constants.HF_HUB_CACHE}, which holds downloaded models, is on a full disk" in str(caught.value)
