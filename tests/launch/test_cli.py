import json
import socket

import pytest
from transformers import AutoTokenizer

from hocket.launch.cli.status import print_status
from hocket.runtime.rpc import inference_pb2 as pb
from hocket.runtime.rpc.wire import decode_status
from support.checkpoints import edited
from support.commands import hocket_in_process
from support.oracle import greedy
from support.processes import hocket


def test_generate_prints_a_line_of_json_for_each_raw_prompt(tiny):
    done = hocket_in_process(
        "generate", tiny(), "abc", "漢", "--raw", "--json", "--temperature=0", "--max-tokens=6", "--device=cpu"
    )
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    answers = [greedy(tiny(), tokenizer(prompt).input_ids, 6) for prompt in ("abc", "漢")]
    expected = [dict(text=tokenizer.decode(ids), token_ids=ids, finish_reason="length") for ids in answers]
    assert list(map(json.loads, done.stdout.splitlines())) == expected, done.stderr


def test_generate_streams_a_chat_and_nothing_else_to_stdout(tiny):
    done = hocket("generate", tiny(), "abc", "--temperature=0", "--max-tokens=6", "--device=cpu")
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "abc"}], add_generation_prompt=True)["input_ids"]
    assert (done.returncode, done.stdout) == (0, tokenizer.decode(greedy(tiny(), ids, 6)) + "\n"), done.stderr


@pytest.mark.parametrize(("used", "pages", "share"), [(3, 12, "25%"), (0, 0, "0%")], ids=["decoder", "encoder"])
def test_status_gives_the_share_of_the_cache_in_use_also_where_there_is_none(capsys, used, pages, share):
    replica = dict(state="serving", used_pages=used, pages=pages, prompt_tokens=10, cached_tokens=4)
    print_status(decode_status(pb.Status(model="m", healthy=True, replicas=[replica])))
    assert capsys.readouterr().out.splitlines()[4].split() == ["0", "serving", "0", "0", share, "40%", "0", "0", "0"]


def test_status_gives_the_acceptance_of_a_drafter(capsys):
    replicas = [dict(drafts=400, draft_tokens=1200, accepted_draft_tokens=300), dict(replica=1)]
    print_status(decode_status(pb.Status(model="m", drafter="ngram", replicas=replicas)))
    _, table = capsys.readouterr().out.split("Speculative decoding (ngram)\n")
    rows = [line.split() for line in table.splitlines()[1:3]]
    assert rows == [["0", "1,200", "300", "25%", "1.75"], ["1", "0", "0", "0%", "1.00"]]


def assert_one_line(done, message):
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("hocket: ") and message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "empty"),
        ([], "PROMPT"),
        (["a", "--temperature=-1"], "temperature must be"),
        (["a", "--tp=two"], "--tp"),
        (["a", "--tp=10"], "Lower --tp"),
        (["a", "--max-model-len=9999"], "limit is 512"),
        (["a", "--no-such-flag"], "--no-such-flag"),
    ],
    ids=str,
)
def test_a_mistake_gets_one_line_and_status_2(tiny, arguments, message):
    assert_one_line(hocket_in_process("generate", tiny(), *arguments), message)


def test_a_mistake_that_the_workers_find_gets_one_line_too(tiny, tmp_path):
    model = edited(tiny(), tmp_path, num_hidden_layers=3)
    done = hocket(
        "serve",
        model,
        "--grpc-port=0",
        "--port=0",
        "--tp=2",
        "--launcher=local",
        "--device=cpu",
        "--skip-tokenizer-init",
    )
    done.stderr = "".join(line for line in done.stderr.splitlines(True) if "[c10d]" not in line)  # on hosts without DNS
    assert_one_line(done, "lacks the tensor model.layers.2")


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_that_is_taken_is_named(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = hocket("serve", tiny(), "--port=0", "--grpc-port=0", flag, taken.getsockname()[1])
    assert_one_line(done, f"Choose another --host or {flag}.")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--api-key=", "api_key must be"),
        ("--ssl-certfile=/nonexistent.pem", "PEM certificate"),
        ("--ssl-certfile=", "PEM certificate"),
        ("--ssl-keyfile=key.pem", "needs --ssl-certfile"),
        ("--config=/nonexistent.yaml", "/nonexistent.yaml"),
        ("--port=65536", "at most 65535"),
    ],
)
def test_a_servers_mistake_is_named_before_the_model_is_looked_for(flag, message):
    assert_one_line(hocket("serve", "/nonexistent", "--port=0", "--grpc-port=0", flag), message)


@pytest.mark.parametrize("command", ["status", "chat"])
def test_a_server_that_is_not_there_is_named(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert_one_line(hocket_in_process(command, address), f"No hocket server answers over gRPC at {address}")
