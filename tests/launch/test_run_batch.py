"""`hocket run-batch`. All runs but one share an engine."""

import asyncio
import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from starlette.responses import JSONResponse

from hocket import EngineError, SamplingParams
from hocket.launch.batch import files, runner
from support.commands import hocket_in_process
from support.threads import threaded_llm

CHAT = [{"role": "user", "content": "a bad cab"}]


def request(custom_id, url="/v1/completions", **body):
    body = {"max_tokens": 3, "temperature": 0} | (body or {"prompt": f"a {custom_id}"})
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def results_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def llm(tiny):
    with threaded_llm(tiny()) as llm:
        yield llm


@pytest.fixture
def batch(llm, tiny, tmp_path):
    source = tmp_path / "in.jsonl"
    output = tmp_path / "out.jsonl"

    def run(content=None):
        if content is not None:
            source.write_bytes(content)
        engine = contextlib.nullcontext(llm._frontend)
        with mock.patch("hocket.launch.batch.command.start_engine", return_value=engine):
            return hocket_in_process("run-batch", tiny(), "-i", source, "-o", output)

    return SimpleNamespace(run=run, output=output)


def test_the_command_gives_the_answers_of_llm_in_openais_format(llm, tiny, tmp_path):
    lines = [request("chat", "/v1/chat/completions", messages=CHAT, model="name"), request("text")]
    (tmp_path / "in").write_text("\n".join(lines))
    flags = ["--device", "cpu", "--launcher", "local", "--served-model-name", "name"]
    done = hocket_in_process("run-batch", tiny(), "-i", tmp_path / "in", "-o", tmp_path / "out", *flags)
    assert done.returncode == 0, done.stderr

    chat, text = results_in(tmp_path / "out")
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("chat", None, 200)
    params = SamplingParams(max_tokens=3, temperature=0)
    message = ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message
    assert message.content == llm.chat(CHAT, params)[0].outputs[0].text
    choice = Completion.model_validate(text["response"]["body"]).choices[0]
    assert choice.text == llm.generate("a text", params)[0].outputs[0].text


def test_the_routes_of_other_apis_answer_and_refuse_too(batch):
    lines = [
        request("a", "/v1/messages", messages=CHAT),
        request("b", "/v1/responses", input="a", max_output_tokens=16),
        request("c", "/v1/messages", messages=5),
    ]
    batch.run("\n".join(lines).encode())
    message, response, refusal = results_in(batch.output)
    assert message["response"]["body"]["type"] == "message"
    assert response["response"]["body"]["object"] == "response"
    assert refusal["error"]["code"] == "invalid_request_error"


def test_a_bad_line_gets_an_error_and_stops_nothing(batch, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 4000)
    cases = [
        ("not json", None, "malformed"),
        ("[]", None, "Expected `object`"),
        ('{"url": "/v1/completions", "body": {}}', None, "custom_id"),
        ('{"custom_id": "a", "url": "/v1/completions"}', "a", "body"),
        (request("b").replace("POST", "GET"), "b", "method"),
        (request("c", "/nowhere"), "c", "Not Found"),
        (request("d", prompt="a", stream=True), "d", "cannot stream"),
        (request("e", prompt="a", temperature=-1), "e", "temperature"),
        (request("f", prompt="1" * 600), "f", "maximum context length"),
        (request("g", prompt="a" * 9000), None, "fewer than"),
        (request("h", prompt="BYTE"), "h", "Unicode"),
    ]
    text = "\n".join([*(line for line, _, _ in cases), request("good")])
    done = batch.run(text.encode().replace(b"BYTE", b"\xff"))
    assert done.returncode == 0, done.stderr
    assert "12 results, of which 11 are errors" in done.stderr
    *bad, good = results_in(batch.output)
    assert good["response"]["status_code"] == 200
    for number, (result, (_, custom_id, cause)) in enumerate(zip(bad, cases, strict=True), 1):
        assert result["custom_id"] == custom_id
        assert result["error"]["message"].startswith(f"Line {number}: ")
        assert cause in result["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_are_read(batch, encoding):
    batch.run(f"{request('a')}\r\n\r\n{request('b')}\r\n".encode(encoding))
    assert [(result["custom_id"], result["error"]) for result in results_in(batch.output)] == [("a", None), ("b", None)]


@pytest.mark.parametrize("torn_bytes", [0, 3, 80, -1])
def test_an_interrupted_run_resumes(batch, torn_bytes):
    batch.run("\n".join(map(request, "abc")).encode())
    first, second, _ = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(first + second[:torn_bytes])
    assert "Resuming after 1 results" in batch.run().stderr
    # A second answer would have a new random id.
    assert batch.output.read_bytes().startswith(first)
    assert [result["custom_id"] for result in results_in(batch.output)] == ["a", "b", "c"]


def test_an_output_with_other_content_is_left_alone(batch):
    batch.run(request("a").encode())
    for content in (batch.output.read_bytes(), b"my notes", b"my notes\n"):
        batch.output.write_bytes(content)
        done = batch.run(request("a", prompt="changed").encode())
        assert (done.returncode, batch.output.read_bytes()) == (2, content)
        assert "is not a result of this input" in done.stderr


def test_a_missing_input_and_an_output_in_use_are_refused(batch):
    assert "Cannot read" in batch.run().stderr
    assert not batch.output.exists()
    with files.open_output(str(batch.output)):
        assert "Another run is writing" in batch.run(request("a").encode()).stderr


def stand_in_frontend():
    return SimpleNamespace(replicas=[SimpleNamespace(num_slots=1)], healthy=True, failure=None)


def input_line(number):
    return files.InputLine(number=number, content=request(str(number)).encode(), result_id=str(number))


def test_reading_stays_close_to_writing():
    written = []

    def lines():
        for number in range(200):
            assert number - len(written) <= 16
            yield input_line(number)

    asyncio.run(runner.BatchRunner(stand_in_frontend(), JSONResponse({})).run(lines(), written.append))
    assert [result["custom_id"] for result in written] == [str(number) for number in range(200)]


def test_a_full_queue_and_a_failed_engine_give_no_error_lines(monkeypatch):
    monkeypatch.setattr(runner, "RETRY_SECONDS", 0)
    frontend = stand_in_frontend()
    statuses = [429, 503, 200]
    written = []

    async def routes(scope, receive, send):
        await JSONResponse({}, statuses.pop(0) if statuses else 503)(scope, receive, send)

    asyncio.run(runner.BatchRunner(frontend, routes).run([input_line(1)], written.append))
    frontend.healthy = False
    frontend.failure = "The GPU is gone."
    with pytest.raises(EngineError, match="GPU is gone"):
        asyncio.run(runner.BatchRunner(frontend, routes).run([input_line(2)], written.append))
    assert [result["response"]["status_code"] for result in written] == [200]
