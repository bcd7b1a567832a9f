import json
import os
import shutil
import subprocess
import sys

import pytest

from support.checkpoints import SMOLLM2
from support.processes import ROOT

FOLDERS = ("launch", "workers", "runtime", "comm", "kernels")


def test_no_top_level_folder_can_shadow_another_package():
    assert not [folder for folder in FOLDERS if (ROOT / folder / "__init__.py").exists()]
    assert all((ROOT / "hocket" / folder).resolve() == ROOT / folder for folder in FOLDERS)


def test_the_clients_and_llm_import_nothing_heavy():
    program = "import sys; from hocket import *; print(*{'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == ""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_answers(tmp_path, source):
    def run(*command, **settings):
        return subprocess.check_output(list(map(str, command)), text=True, **{"cwd": tmp_path} | settings)

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info")
        shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")  # through an sdist
        (package,) = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "hocket"}
    assert (site / "hocket/runtime/rpc/inference.proto").exists() and (site / "hocket/py.typed").exists()
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", "import hocket; print(hocket.__file__)", env=environment).startswith(str(site))
    question = ("generate", SMOLLM2, "What is the capital of France?", "--temperature=0", "--json", "--device=cpu")
    assert "Paris" in json.loads(run(site / "bin/hocket", *question, env=environment))["text"]
