"""The manual's links and paths exist, and the commands of its first page do what the page says."""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

import pytest

from hocket.runtime.options import ServerOptions
from support.processes import HOCKET, ROOT, serving

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LINK_TARGET = re.compile(r"\]\(([^)\s]+)\)")
# A source path is written from the root of the repository, in backticks.
SOURCE_PATH = re.compile(r"`((?:\.ci|comm|deploy|docs|hocket|kernels|launch|runtime|tests|workers)/[\w./*-]*)`")


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def link_is_broken(page, target):
    path, _, anchor = target.partition("#")
    file = page.parent / path if path else page
    if not file.exists():
        return True
    return bool(anchor) and anchor not in anchors_of(file)


def test_every_link_and_anchor_exists():
    links = [(page, target) for page in PAGES for target in LINK_TARGET.findall(prose_of(page))]
    local_links = [(page, target) for page, target in links if "://" not in target]
    assert local_links
    assert [f"{page.name}: {target}" for page, target in local_links if link_is_broken(page, target)] == []


def test_every_source_path_exists():
    paths = [(page, path) for page in PAGES for path in SOURCE_PATH.findall(prose_of(page))]
    assert paths
    assert [f"{page.name}: {path}" for page, path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


def test_the_readme_links_to_every_page():
    linked = {target.partition("#")[0] for target in LINK_TARGET.findall(prose_of(ROOT / "README.md"))}
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} <= linked


@dataclass
class Example:
    language: str
    code: str
    output: str = ""


def examples_of(page):
    """The page's code blocks. A `text` block shows part of the output of the block before it."""
    examples = []
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "text":
            examples[-1].output = code.strip()
        else:
            examples.append(Example(language, code))
    return examples


def output_of(language, code):
    """In a shell, `hocket` means this checkout's command, whatever is installed."""
    define_hocket = f'hocket() {{ {shlex.join(HOCKET)} "$@"; }}\n'
    command = {"sh": ["bash", "-c", define_hocket + code], "python": [sys.executable, "-c", code]}[language]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=120)


@pytest.mark.slow
def test_the_commands_of_getting_started_print_what_the_page_shows(tmp_path):
    install, serve, *clients = examples_of(ROOT / "docs/getting-started.md")
    assert "pip install" in install.code
    assert clients
    program, command, *arguments = shlex.split(serve.code)
    assert (program, command) == ("hocket", "serve")

    with serving(tmp_path, *arguments) as server:
        # The page uses the default ports. This server has free ones, so that no call can reach another program.
        defaults = ServerOptions()
        addresses = {
            f"{defaults.host}:{defaults.port}": server.url.removeprefix("http://"),
            f"{defaults.host}:{defaults.grpc_port}": server.address,
        }

        def with_real_addresses(text):
            replaced, count = re.subn(r"127\.0\.0\.1:\d+", lambda match: addresses[match[0]], text)
            assert count, f"This names no address: {text}"
            return replaced

        for line in serve.output.splitlines():
            assert with_real_addresses(line) in server.log.read_text()
        for client in clients:
            printed = output_of(client.language, with_real_addresses(client.code))
            assert client.output, f"The page shows no output for: {client.code}"
            assert client.output in printed
