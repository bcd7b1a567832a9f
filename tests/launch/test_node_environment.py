"""Which of the command's settings a rank on another node takes."""

import os
from unittest import mock

import pytest
from huggingface_hub import constants

from hocket.launch.launchers.node_environment import adopt, hub_settings, library_settings


def on_node(settings, raylet, **set_by_ray):
    """A worker's environment, once it has adopted `settings`."""
    with (
        mock.patch.dict(os.environ, raylet | set_by_ray, clear=True),
        mock.patch("psutil.Process.environ", return_value=raylet),
    ):
        adopt(settings)
        return dict(os.environ)


@pytest.mark.parametrize(("variables", "token"), [({"HF_TOKEN": "hf_variable"}, "hf_variable"), ({}, "hf_login")])
def test_a_node_gets_the_token_and_the_hubs_settings_only_for_a_hub_name(tmp_path, monkeypatch, variables, token):
    (tmp_path / "token").write_text("hf_login\n")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    hub = {"HF_ENDPOINT": "http://127.0.0.1:1", "HF_HUB_DOWNLOAD_TIMEOUT": "60"}
    with mock.patch.dict(os.environ, variables | hub | {"HOCKET_API_KEY": "sesame"}, clear=True):
        settings = hub_settings("org/name")
        assert hub_settings(str(tmp_path)) == {}
    assert on_node(settings, {}) == hub | {"HF_TOKEN": token}
    assert on_node(settings, {"HF_TOKEN": "hf_node"})["HF_TOKEN"] == "hf_node"


def test_a_node_takes_the_commands_cache_folder_if_it_has_that_folder_and_names_no_other(tmp_path):
    assert on_node({"HF_HOME": str(tmp_path)}, {}) == {"HF_HOME": str(tmp_path)}
    assert on_node({"HF_HOME": str(tmp_path / "missing")}, {}) == {}
    assert on_node({"HF_HUB_CACHE": str(tmp_path)}, {"HF_HOME": "/own"}) == {"HF_HOME": "/own"}


def test_the_number_of_threads_is_the_nodes_or_the_commands_but_never_rays():
    command = {"OMP_NUM_THREADS": "4", "TORCH_NCCL_BLOCKING_WAIT": "1"}
    with mock.patch.dict(os.environ, command, clear=True):
        settings = library_settings()
    assert on_node({}, {}, OMP_NUM_THREADS="1") == {}
    assert on_node(settings, {}, OMP_NUM_THREADS="1") == command
    assert on_node(settings, {"OMP_NUM_THREADS": "2"})["OMP_NUM_THREADS"] == "2"
