"""A constraint leaves the model free to reason first, and to call tools in place of the answer."""

import json
from dataclasses import replace

import pytest

from hocket import SamplingParams
from hocket.runtime.frontend.grammar.framing import Framing, Reasoning, framing_of
from hocket.runtime.http.answer_plan import plan_answer
from hocket.runtime.http.bodies import ChatBody, decode
from hocket.runtime.http.parsers.message_parser import Markup, MessageParser
from support.calls import DEEPSEEK, KIMI, PARSERS, written_call
from support.checkpoints import VOCABULARY, edited
from support.grammars import Vocabulary
from support.http import MODEL, http_server
from support.threads import threaded_llm

HARMONY = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
TAGS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|python_tag|>", *DEEPSEEK, *KIMI, *HARMONY),
]
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if thinks %}<think>{{ opening }}{% endif %}"
    "{% if closes %}</think>\n\n{% endif %}{% endif %}"
)
USER = {"role": "user", "content": "a"}
SCHEMA = {
    "type": "object",
    "properties": {"mode": {"enum": ["r", "w"]}, "count": {"$ref": "#/$defs/Count"}, "text": {"type": "string"}},
    "required": ["mode", "count"],
    "additionalProperties": False,
    "$defs": {"Count": {"type": "integer"}},
}
FITTING = {"mode": "w", "count": 3, "text": "a <b>\nc"}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
THOUGHT = "Hm, {no} <tool_call> é\n"


def tools(**more):
    return [{"type": "function", "function": {"name": name, "parameters": SCHEMA, **more}} for name in ("f", "fg")]


@pytest.fixture(scope="module", params=["tokens", "letters"])
def vocabulary(request, tmp_path_factory):
    """Tags are tokens of their own in most tokenizers, but not in all."""
    vocabulary = Vocabulary(tmp_path_factory.mktemp("text"), TAGS if request.param == "tokens" else (), TEMPLATE)
    yield vocabulary
    vocabulary.grammars.close()


def judge(vocabulary, parser, reasoning, **fields):
    """Tells whether a chat with these fields may get a given answer."""
    body = decode(json.dumps({"messages": [USER]} | fields).encode(), ChatBody)
    plan = plan_answer(body, body.sampling().get("structured_outputs"), Markup("qwen3", parser), parser == "openai")
    grammar = vocabulary.grammars.compile(plan.constraint, replace(plan.framing, reasoning=reasoning))
    return lambda *pieces: vocabulary.admits(grammar, *pieces)


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        (FORMAT, json.dumps(FITTING)),
        ({"guided_regex": "[0-9]+/x"}, "12/x"),
        ({"guided_choice": ["yes", "no"]}, "no"),
        ({"tools": tools(), "tool_choice": "required"}, json.dumps([{"name": "f", "arguments": FITTING}])),
        ({"tools": tools(), "tool_choice": tools()[1]}, json.dumps({"name": "fg", "arguments": FITTING})),
    ],
    ids=["schema", "regex", "choice", "required", "named"],
)
def test_the_constraint_begins_where_the_reasoning_ends(vocabulary, fields, answer):
    opened, optional, over = (
        judge(vocabulary, "qwen3_coder", reasoning, **fields)
        for reasoning in (Reasoning.OPEN, Reasoning.OPTIONAL, Reasoning.OVER)
    )
    reasoned = f"{THOUGHT}</think>\n\n{answer}"
    assert opened(reasoned) and opened(f"</think>{answer}")
    assert not opened(answer) and not opened(f"{THOUGHT}</think>\n\nfree words")
    assert optional(answer) and optional(f"<think>{reasoned}")
    assert not optional(reasoned) and not optional("<think>a</think>free words")
    assert over(answer) and not over(f"<think>{reasoned}")


@pytest.mark.parametrize("parser", PARSERS)
def test_with_tools_and_a_format_the_model_may_call_or_answer(vocabulary, parser):
    admits = judge(vocabulary, parser, Reasoning.OPTIONAL, tools=tools(), **FORMAT)
    call = written_call(parser, "fg", {"any": "thing"})
    assert admits(call) and admits(f"<think>a</think>\n\n{call}") and admits(json.dumps(FITTING))
    assert not admits(written_call(parser, "unknown", {})) and not admits("free words") and not admits('{"mode": 1}')
    assert parser == "llama3_json" or admits(f"<think>Never closed. {call}")


@pytest.mark.parametrize("parser", PARSERS)
def test_a_strict_tools_arguments_fit_its_schema_and_words_stay_free(vocabulary, parser):
    admits = judge(vocabulary, parser, Reasoning.OPTIONAL, tools=tools(strict=True))
    words = "" if parser == "llama3_json" else "I will.\n"
    assert admits("<think>a</think>{free} words") and admits(words + written_call(parser, "f", FITTING))
    for wrong in (FITTING | {"mode": "x"}, FITTING | {"count": "many"}, {"mode": "r"}):
        assert not admits(words + written_call(parser, "f", wrong))


@pytest.mark.parametrize("parser", ["hermes", "deepseek_v3", "deepseek_v31", "kimi_k2"])
def test_a_required_call_follows_the_reasoning_in_the_models_own_form(vocabulary, parser):
    admits = judge(vocabulary, parser, Reasoning.OPEN, tools=tools(), tool_choice="required")
    call = written_call(parser, "f", FITTING)
    assert admits(f"Perhaps {call}</think>\n\n{call}")
    assert not admits(call) and not admits("</think>words") and not admits(f"</think>{written_call(parser, 'f', {})}")


def test_the_model_may_split_the_markup_of_a_call_into_any_tokens(vocabulary):
    admits = judge(
        vocabulary,
        "qwen3_coder",
        Reasoning.OVER,
        tools=[{"type": "function", "function": {"name": "abcdef"}}],
        **FORMAT,
    )
    assert admits("<tool_call>\n<function=", *"abcdef", ">\n</function>\n</tool_call>")


def test_gpt_oss_analyzes_and_then_answers_or_calls(vocabulary):
    analysis = "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant"
    final = f"<|channel|>final<|message|>{json.dumps(FITTING)}"
    call = f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{json.dumps(FITTING)}<|call|>"
    words = "<|channel|>final<|message|>free words"
    misfit = call.replace('"w"', '"x"')
    both = judge(vocabulary, "openai", Reasoning.OPTIONAL, tools=tools(), **FORMAT)
    assert both(analysis + final) and both(final) and both(analysis + call) and not both(analysis + words)
    required = judge(vocabulary, "openai", Reasoning.OPTIONAL, tools=tools(), tool_choice="required")
    assert required(analysis + call) and not required(analysis + final) and not required(analysis + misfit)
    strict = judge(vocabulary, "openai", Reasoning.OPTIONAL, tools=tools(strict=True))
    assert strict(analysis + call) and strict(analysis + words) and not strict(analysis + misfit)


def said(role, content):
    return {"role": role, "content": content}


CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    ("messages", "settings", "expected"),
    [
        ([USER], {"thinks": True, "opening": " \t\n"}, Reasoning.OPEN),
        ([USER], {"thinks": True, "opening": "\nOkay, so"}, Reasoning.OPEN),
        ([USER, said("assistant", "<think>Let me")], CONTINUED, Reasoning.OPEN),
        ([said("user", "<think>")], {"thinks": True}, Reasoning.OPEN),
        ([said("user", "Is <think> a tag?")], {}, Reasoning.OPTIONAL),
        ([said("user", "<think>")], CONTINUED, Reasoning.OPTIONAL),
        ([USER, said("assistant", "<think>Cut"), USER], {}, Reasoning.OPTIONAL),
        ([USER], {"tools": tools(description="<think>")}, Reasoning.OPTIONAL),
        ([USER], {"thinks": True, "closes": True}, Reasoning.OVER),
        ([USER, said("assistant", "<think>a</think>It is")], CONTINUED, Reasoning.OVER),
    ],
    ids=range(10),
)
def test_only_the_template_or_a_continued_answer_opens_the_reasoning(vocabulary, messages, settings, expected):
    prompt = {"messages": messages, "chat_template_kwargs": settings, "framing": Framing(reasoning=Reasoning.OPTIONAL)}
    chat = vocabulary.tokenizer.chat_template.render(messages, settings, max_tokens=1000)
    assert framing_of(vocabulary.tokenizer, prompt, chat.guarded).reasoning is expected


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [("a <think>\n", True), ("a</s><think>So", True), ("A log with <think> in it:", False), ("<think></s>", False)],
    ids=range(4),
)
def test_a_plain_prompt_may_end_in_the_reasoning_too(vocabulary, prompt, is_open):
    assert (framing_of(vocabulary.tokenizer, prompt, prompt).reasoning is Reasoning.OPEN) == is_open


@pytest.mark.parametrize(
    ("parser", "reasoning", "content"), [("deepseek_r1", "a", "b"), ("qwen3", None, "a\n</think>b")]
)
def test_only_deepseek_r1_reasons_without_an_opening_tag(vocabulary, parser, reasoning, content):
    body = decode(json.dumps({"messages": [USER]}).encode(), ChatBody)
    plan = plan_answer(body, None, Markup(reasoning_parser=parser), harmony_template=False)
    chat = vocabulary.tokenizer.chat_template.render([USER], {}, max_tokens=1000)
    framing = framing_of(vocabulary.tokenizer, {"messages": [USER], "framing": plan.framing}, chat.guarded)
    message = MessageParser(plan.markup, reasoning=framing.reasoning).add("a\n</think>b", last=True)
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    edited(tiny(vocab_size=VOCABULARY + 1), folder, "tokenizer_config.json", extra_special_tokens=["</think>"])
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with threaded_llm(folder) as llm:
        yield llm


@pytest.mark.parametrize("parser", ["qwen3", "none"])
def test_a_client_gets_the_reasoning_and_then_the_constrained_content(llm, parser):
    extra = dict(guided_choice=["yes", "no"], chat_template_kwargs={"thinks": True}, logit_bias={VOCABULARY: 5})
    with http_server(llm, reasoning_parser=parser) as server:
        reply = server.client.chat.completions.create(model=MODEL, messages=[USER], n=3, seed=0, extra_body=extra)
    assert all(choice.message.content in ("yes", "no") for choice in reply.choices)
    assert any(getattr(choice.message, "reasoning", None) for choice in reply.choices)


def test_in_a_batch_only_the_prompts_that_end_in_the_reasoning_go_on_with_it(llm):
    params = SamplingParams(
        structured_outputs={"choice": ["yes"]}, logit_bias={VOCABULARY: 100}, skip_special_tokens=False
    )
    chat = {"messages": [USER], "chat_template_kwargs": {"thinks": True}}
    token_ids = {"prompt_token_ids": llm._frontend.tokenizer.backend.encode("a<think>").ids}
    results = llm.generate(["a", chat, token_ids, {"messages": [USER]}], params)
    assert [result.outputs[0].text.replace("\n", "") for result in results] == ["yes", *2 * ["</think>yes"], "yes"]
