"""An LLM whose controller and workers are threads of the test's process: quick to start, and open to patches."""

import contextlib
import datetime
import functools
import socket
import threading
from unittest import mock

import torch
import torch.distributed as dist

from hocket import LLM
from hocket.comm.groups import World
from hocket.comm.process_group import Group
from hocket.launch.launchers.jobs import run_controller, run_worker
from hocket.runtime.protocol.channel import Channel
from hocket.runtime.protocol.frontend_messages import Attach, ToFrontend
from support.processes import wait_for


class ThreadLauncher:
    def __init__(self, deployment):
        listener = socket.create_server(("127.0.0.1", 0))
        self._address = listener.getsockname()
        self._key = deployment.key
        self._awaits_frontend = True
        ranks = range(deployment.options.parallel.ranks)
        jobs = (
            functools.partial(run_controller, deployment, listener),
            *(functools.partial(run_worker, deployment, rank, "127.0.0.1", self._address) for rank in ranks),
        )
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def controller_address(self):
        self._awaits_frontend = False
        return self._address

    def check(self):
        assert all(thread.is_alive() for thread in self._threads)

    def dismiss(self):
        """Threads cannot be killed. They end when the front end leaves, so one that never came is played here."""
        if self._awaits_frontend:
            with contextlib.closing(Channel.connect(self.controller_address(), self._key, ToFrontend)) as channel:
                channel.send(Attach())

    def stop(self):
        for thread in self._threads:
            thread.join(2)


class ThreadWorld:
    """torch has one world a process, so these gloo groups belong to none. Pipeline stages need real processes."""

    groups = World.groups

    def __init__(self, store, rank, size, _address, listener, interface, *_):
        self._store, self._rank, self._size, self._interface, self._groups = store, rank, size, interface, 0
        if listener:
            listener.close()

    def barrier(self):
        self.group([range(self._size)]).handle.barrier().wait()

    def group(self, choices):
        self._groups += 1
        ranks = next((ranks for ranks in choices if self._rank in ranks), ())
        if len(ranks) < 2:
            return Group()
        options, place = dist.ProcessGroupGloo._Options(), ranks.index(self._rank)
        options._devices = [dist.ProcessGroupGloo.create_device(interface=self._interface)]
        options._timeout = datetime.timedelta(seconds=120)
        store = dist.PrefixStore(f"{self._groups} {ranks[0]}", self._store)
        handle, kind = dist.ProcessGroup(store, place, len(ranks)), dist.ProcessGroup.BackendType.GLOO
        handle._set_default_backend(kind)
        handle._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, place, len(ranks), options))
        return Group(place, len(ranks), handle)


def wait_until_idle(llm):
    wait_for(lambda: (stats := llm._frontend.stats).running == stats.waiting == stats.used_pages == 0)


def threaded_llm(model, join_world=None, **options):
    join_world = join_world or functools.partial(ThreadWorld, dist.HashStore())
    with (
        mock.patch("hocket.launch.launchers.launcher.LocalLauncher", ThreadLauncher),
        mock.patch("hocket.workers.context.join_world", join_world),
    ):
        return LLM(model, **{"device": "cpu", "launcher": "local", "page_size": 16, "recovery_timeout": 0} | options)
