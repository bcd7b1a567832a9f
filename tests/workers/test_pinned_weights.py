"""An engine keeps the weights that it started with, or says why it cannot."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from hocket import LLM, ConfigError
from hocket.runtime.model.checkpoint import open_checkpoint
from hocket.runtime.model.files import pinning
from hocket.runtime.options import parse_options
from support.hub_cache import NAME, OfflineHub
from support.oracle import assert_matches, random_prompts
from support.processes import wait_for

FILE = "model.safetensors"
DIFFER = "differ from those that this engine started with"
FIRST_COMMIT, SECOND_COMMIT = "a" * 40, "b" * 40


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "first")


@pytest.fixture
def other(tiny, tmp_path):
    """The same config, and files of the same size."""
    folder = shutil.copytree(tiny(), tmp_path / "second")
    save_file({name: -tensor for name, tensor in load_file(tiny() / FILE).items()}, folder / FILE, dict(format="pt"))
    return folder


@pytest.fixture
def sampled(monkeypatch):
    """Makes a tiny checkpoint count as one that is too large to read in full."""
    monkeypatch.setattr(pinning, "SAMPLE_BYTES", 64)
    monkeypatch.setattr(pinning, "SAMPLES", 128)


def pin(model):
    return open_checkpoint(parse_options(model)).weights


def loaded(pinned):
    with pinned.verified() as paths:
        return [path.read_bytes() for path in paths]


def overwrite(path, data):
    """In place, and with the modification time that it had."""
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_last_bit_flipped(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    return data


def move_link(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    return link


def test_a_moved_link_to_the_folder_or_to_a_file_changes_nothing(model, other, tmp_path):
    original = (model / FILE).read_bytes()
    pinned = pin(move_link(tmp_path / "current", model))
    move_link(tmp_path / "current", other)
    assert loaded(pinned) == [original]

    move_link(model / FILE, (model / FILE).rename(tmp_path / "blob"))
    pinned = pin(model)
    move_link(model / FILE, other / FILE)
    assert loaded(pinned) == [original]


def test_a_moved_link_whose_old_target_is_gone_is_refused(model, other, tmp_path):
    pinned = pin(move_link(tmp_path / "current", model))
    move_link(tmp_path / "current", other)
    shutil.rmtree(model)
    with pytest.raises(ConfigError, match=f"second/{FILE} {DIFFER}"):
        loaded(pinned)


def test_one_changed_bit_is_refused_until_the_file_is_put_back(model, tiny):
    pinned = pin(model)
    overwrite(model / FILE, with_last_bit_flipped(model / FILE))
    with pytest.raises(ConfigError, match=DIFFER):
        loaded(pinned)
    (model / FILE).unlink()
    with pytest.raises(ConfigError, match=f"{FILE}, which this engine started with, is missing"):
        loaded(pinned)
    shutil.copy(tiny() / FILE, model)
    assert loaded(pinned) == [(tiny() / FILE).read_bytes()]


@pytest.mark.usefixtures("sampled")
def test_a_change_to_any_one_tensor_of_a_large_file_is_refused(model, tiny):
    pinned = pin(model)
    tensors = load_file(tiny() / FILE)
    for name, tensor in tensors.items():
        save_file(tensors | {name: torch.nextafter(tensor, tensor + 1)}, model / "new", dict(format="pt"))
        overwrite(model / FILE, (model / "new").read_bytes())
        with pytest.raises(ConfigError, match=DIFFER):
            loaded(pinned)
    overwrite(model / FILE, (tiny() / FILE).read_bytes())
    assert loaded(pinned)


@pytest.mark.usefixtures("sampled")
def test_a_large_file_is_only_sampled_and_so_must_keep_its_time_on_the_same_machine(model, monkeypatch):
    lengths = []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda file, length, start: lengths.append(length) or pread(file, length, start))
    pinned = pin(model)
    assert 0 < sum(lengths) < (model / FILE).stat().st_size / 20
    (model / FILE).touch()
    with pytest.raises(ConfigError, match=DIFFER):
        loaded(pinned)
    monkeypatch.setattr(pinning.socket, "gethostname", lambda: "a node with a copy of its own")
    assert loaded(pinned)


def test_a_node_may_resolve_the_path_in_its_own_way_if_it_finds_the_same_weights(model, tmp_path):
    pinned = pin(move_link(tmp_path / "current", model))
    move_link(tmp_path / "current", model.rename(tmp_path / "elsewhere"))
    assert loaded(pinned) == [(tmp_path / "elsewhere" / FILE).read_bytes()]


def test_a_file_that_is_replaced_during_the_load_is_refused(model, other):
    with pytest.raises(ConfigError, match="changed while it was being loaded"), pin(model).verified():
        (other / FILE).replace(model / FILE)


def test_another_node_takes_the_same_commit_after_the_branch_has_moved(model, other, tmp_path, monkeypatch):
    OfflineHub(tmp_path / "head node", monkeypatch).add(FIRST_COMMIT, model)
    pinned = pin(NAME)
    shutil.rmtree(tmp_path / "head node")
    hub = OfflineHub(tmp_path / "other node", monkeypatch)
    hub.add(FIRST_COMMIT, model)
    hub.add(SECOND_COMMIT, other)
    assert loaded(pinned) == [(model / FILE).read_bytes()]
    assert loaded(pin(NAME)) == [(other / FILE).read_bytes()]


@pytest.mark.slow
def test_a_restarted_worker_refuses_other_weights_and_takes_the_first_again(model, other, tiny):
    options = dict(device="cpu", launcher="local", skip_tokenizer_init=True, kv_cache_tokens=512)
    with LLM(model, **options) as llm:
        shutil.copy(other / FILE, model)
        os.kill(llm._frontend.ready.workers[0].pid, signal.SIGKILL)
        wait_for(lambda: DIFFER in (llm._frontend.replicas[0].last_failure or ""), 120)
        shutil.copy(tiny() / FILE, model)
        assert_matches(llm, tiny(), random_prompts(9), 5)
