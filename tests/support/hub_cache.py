"""A cache of the Hugging Face hub, laid out as its client does it, with the hub out of reach."""

import shutil

from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

NAME = "someone/tiny"


class OfflineHub:
    def __init__(self, cache, monkeypatch):
        self._repository = cache / "models--someone--tiny"
        (self._repository / "refs").mkdir(parents=True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(self, commit, folder, not_downloaded=()):
        """The commit becomes the head of the main branch. Its listing also names the files that were left out."""
        snapshot = self._repository / "snapshots" / commit
        shutil.copytree(folder, snapshot, ignore=shutil.ignore_patterns(*not_downloaded))
        names = {*(path.name for path in folder.iterdir()), *not_downloaded}
        write_tree_cache(str(self._repository), commit, {name: TreeCacheEntry(size=1, blob_id="0") for name in names})
        (self._repository / "refs" / "main").write_text(commit)
        return snapshot
