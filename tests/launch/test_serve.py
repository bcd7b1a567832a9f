"""`hocket serve` as an operator runs it: from a file, behind a key and TLS, watched, and drained."""

import datetime
import ipaddress
import json
import shutil
import signal
import ssl
import subprocess
import urllib.request

import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from transformers import AutoTokenizer

from hocket import Client, EngineError, SamplingParams
from support.checkpoints import edited
from support.commands import hocket_in_process
from support.health import health
from support.http import LEGACY_COMPLETIONS
from support.layouts import slow
from support.oracle import greedy
from support.processes import grpcurl_messages, hocket, ranks, serving, wait_for

pytestmark = LEGACY_COMPLETIONS

KEY, SECRET = "open-sesame", "my private prompt"
PROMPT = {"prompt_token_ids": [5, 6]}


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")]), datetime.timedelta(1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(names, False)
    pem, form, plain = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, form, plain))


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """Its checkpoint names code of its own, which would leave a file behind."""
    folder, code = tmp_path_factory.mktemp("serve"), "own.Own"
    model = edited(tiny(), folder / "model", auto_map={"AutoConfig": code, "AutoModelForCausalLM": code})
    model = edited(model, folder / "coded", "tokenizer_config.json", auto_map={"AutoTokenizer": [code, code]})
    (model / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    write_certificate(folder)
    (config := folder / "hocket.yaml").write_text(
        f"api-key: [{KEY}, another]\nssl-certfile: {folder}/cert.pem\nssl-keyfile: {folder}/key.pem\n"
        "served-model-name: tiny\ndevice: cpu\n"
    )
    with serving(folder, model, "--config", config) as started:
        started.ca, started.url = folder / "cert.pem", started.url.replace("http:", "https:")
        started.flags = started.address, "--config", config, "--ca-file", started.ca
        started.trust = ssl.create_default_context(cafile=started.ca)
        yield started
        assert not any(KEY in " ".join(process.cmdline()) for process in started.processes())
    log = started.log.read_text()
    assert not (folder / "ran").exists() and SECRET not in log and KEY not in log and "Traceback" not in log


def test_both_protocols_answer_over_tls_with_the_key_and_not_without(server, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    expected = greedy(tiny(), tokenizer(SECRET).input_ids, 5)

    def over_http(key, **extra):
        http = openai.DefaultHttpxClient(verify=server.trust)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, http_client=http) as client:
            return client.completions.create(model="tiny", prompt=SECRET, max_tokens=5, temperature=0, **extra)

    assert over_http(KEY).choices[0].text == tokenizer.decode(expected)
    assert over_http("another").usage.completion_tokens == 5
    with pytest.raises(openai.AuthenticationError):
        over_http("guess")
    with pytest.raises(openai.BadRequestError):
        over_http(KEY, n=0)
    with Client(server.address, api_key=KEY, tls=server.ca) as client:
        assert client.generate(SECRET, {"max_tokens": 5, "temperature": 0}).outputs[0].token_ids == expected
    with Client(server.address, api_key=KEY) as client, pytest.raises(EngineError, match="UNAVAILABLE"):
        client.generate(SECRET)
    with urllib.request.urlopen(f"{server.url}/metrics", context=server.trust) as reply:
        assert 'vllm:num_requests_running{model_name="tiny"} 0.0' in (text := reply.read().decode())
        assert SECRET not in text


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_gets_a_constrained_answer_with_the_key(server):
    request = {"prompt": SECRET, "sampling": {"structured_outputs": {"choice": ["yes"]}}}
    command = ["grpcurl", "-cacert", server.ca, "-d", json.dumps(request)]
    target = [server.address, "hocket.v1.Inference/Generate"]
    assert "Unauthenticated" in subprocess.run([*command, *target], capture_output=True, text=True).stderr
    output = subprocess.check_output([*command, "-H", f"authorization: Bearer {KEY}", *target], text=True)
    assert "".join(delta.get("text", "") for delta in grpcurl_messages(output)) == "yes"


def test_status_lists_the_workers(server):
    (worker,), (process,) = (
        json.loads(hocket_in_process("status", *server.flags, "--json").stdout)["workers"],
        ranks(server),
    )
    assert [worker[name] for name in ("replica", "rank", "node", "pid")] == [0, 0, "127.0.0.1", process.pid]
    table = hocket("status", *server.flags).stdout
    assert table.startswith("tiny: serving") and f" {process.pid} " in table
    done = hocket_in_process("status", server.address, "--ca-file", server.ca)
    assert done.returncode == 2 and "API key" in done.stderr


def test_chat_remembers_the_conversation(server, tiny):
    tokenizer, messages = AutoTokenizer.from_pretrained(tiny()), [{"role": "system", "content": "cab"}]
    for line in ("abc", "漢 def"):
        messages.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        messages.append({"role": "assistant", "content": tokenizer.decode(greedy(tiny(), ids, 4))})
    flags = "--system-prompt=cab", "--temperature=0", "--max-tokens=4"
    done = hocket("chat", *server.flags, *flags, stdin="abc\r\n\n漢 def\n")
    assert (done.returncode, done.stdout) == (0, "".join(turn["content"] + "\n" for turn in messages[2::2]))


def test_chat_refuses_a_line_in_another_encoding_in_one_line(server):
    done = hocket("chat", *server.flags, on=["env", "PYTHONIOENCODING=ascii:strict"], stdin="café\n")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and "cannot be sent" in done.stderr


@pytest.mark.parametrize("ending", ["finished", slow("timeout"), slow("no replica"), slow("second signal")])
def test_sigterm_to_every_process_refuses_new_requests_and_lets_open_ones_end(tiny, tmp_path, ending):
    model, length = tiny(max_position_embeddings=100_000), 300 if ending == "finished" else 99_000
    flags = "--device=cpu", "--skip-tokenizer-init", f"--shutdown-timeout={3 if ending == 'timeout' else 300}"
    with serving(tmp_path, model, *flags) as server, Client(server.address) as client:
        settings, (worker,) = dict(max_tokens=length, temperature=0), ranks(server)
        api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        extra = dict(ignore_eos=True, return_token_ids=True)
        chunks = api.completions.create(model=str(model), prompt=[5, 6], stream=True, extra_body=extra, **settings)
        first = next(deltas := client.stream(PROMPT, SamplingParams(ignore_eos=True, **settings)))
        worker.suspend()  # keeps both open for as long as the test needs
        for process in server.processes():
            process.terminate()
        wait_for(lambda: "Finishing 2 requests" in server.log.read_text())
        with pytest.raises(EngineError, match="UNAVAILABLE: The server is shutting down"):
            client.generate(PROMPT)
        with pytest.raises(openai.InternalServerError, match="503"):
            api.completions.create(model=str(model), prompt=[5, 6])
        assert health(server) == (503, "NOT_SERVING")
        if ending == "finished":
            worker.resume()
            expected = greedy(model, [5, 6], length)
            assert [token for delta in (first, *deltas) for token in delta.token_ids] == expected
            assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected
        else:
            if ending == "second signal":
                server.process.send_signal(signal.SIGINT)
            if ending == "no replica":
                worker.kill()
            for stream, kind in ((deltas, EngineError), (chunks, openai.APIError)):
                with pytest.raises(kind, match="shutting down"):
                    list(stream)
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()
