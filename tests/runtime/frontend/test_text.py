import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import decoders, models
from transformers import AutoTokenizer

from hocket import RequestError
from hocket.runtime.frontend.text.detokenizer import Detokenizer, StopStrings
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from support.checkpoints import BOS, VOCABULARY, byte_level_tokenizer


def byte_fallback_tokenizer():
    """Decodes as Llama 2's and Mistral's do."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁a", "b"]
    tokenizer = BackendTokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


BYTE_LEVEL, BYTE_FALLBACK = byte_level_tokenizer().backend_tokenizer, byte_fallback_tokenizer()


def pieces(tokenizer, ids, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt, True)
    return [*map(detokenizer.add, ids), detokenizer.flush()]


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, BYTE_FALLBACK], ids=["byte-level", "byte-fallback"])
@given(text=st.text("ab é漢字🎉👩\u200d💻").map("b".__add__))
def test_characters_that_span_tokens_arrive_whole(tokenizer, text):
    assert "".join(pieces(tokenizer, tokenizer.encode(text).ids)) == text


def test_a_character_split_two_and_one_is_held_back_until_it_is_whole():
    tokenizer = BackendTokenizer(models.BPE({"æ¼": 0, "¢": 1}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert pieces(tokenizer, [0, 1, 0]) == ["", "漢", "", "\ufffd"]


@given(st.lists(st.integers(0, 260) | st.integers(0, VOCABULARY + 5)), st.lists(st.integers(0, 260), max_size=6))
def test_any_ids_stream_to_one_decode_of_them_all_after_any_prompt(ids, prompt):
    assert "".join(pieces(BYTE_LEVEL, ids, prompt)) == BYTE_LEVEL.decode(ids)


@given(st.lists(st.lists(st.integers(0, 260), min_size=1, max_size=5)))
def test_ids_that_come_several_at_a_time_give_the_same_text(groups):
    detokenizer = Detokenizer(BYTE_LEVEL, [], True)
    text = "".join(detokenizer.add(*group) for group in groups) + detokenizer.flush()
    assert text == BYTE_LEVEL.decode([token for group in groups for token in group])


def test_an_answer_keeps_its_leading_space():
    assert pieces(BYTE_FALLBACK, [256, 257], prompt=[257]) == [" a", "b", ""]


def test_a_stray_byte_costs_no_other_character():
    assert "".join(pieces(BYTE_FALLBACK, [*"é".encode(), 0xFF, 257, 256])) == "é\ufffdb a"


SKIPPED, LEAD, TAIL = BOS, BYTE_LEVEL.token_to_id("æ"), BYTE_LEVEL.token_to_id("¼")
RUNS = st.tuples(st.sampled_from([SKIPPED, VOCABULARY, LEAD, TAIL, 70]), st.sampled_from([1, 2, 30, 31, 32, 33, 70]))


@given(st.lists(RUNS, max_size=8))
def test_long_runs_of_skipped_tokens_and_stray_bytes_stream_to_one_decode_of_them_all(runs):
    ids = [token for token, count in runs for _ in range(count)]
    assert "".join(pieces(BYTE_LEVEL, ids)) == BYTE_LEVEL.decode(ids)


def test_tokens_that_each_end_within_a_character_lose_none():
    tokenizer = BackendTokenizer(models.BPE({"æ¼": 0, "¢æ¼": 1, "¢": 2}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert "".join(pieces(tokenizer, [0, *[1] * 99, 2])) == "漢" * 100


def test_a_word_keeps_its_space_after_a_long_run():
    assert "".join(pieces(BYTE_FALLBACK, [257, *[999] * 99, 256, *[0xFF] * 99, 256])) == "b a" + "\ufffd" * 99 + " a"


@pytest.mark.parametrize("run", [[SKIPPED], [VOCABULARY], [TAIL], [LEAD], [LEAD, SKIPPED]])
def test_the_tokens_that_each_step_decodes_do_not_grow_with_a_run(run):
    detokenizer = Detokenizer(BYTE_LEVEL, [70], True)
    for token in run * 1000:
        detokenizer.add(token)
        assert len(detokenizer._given + detokenizer._held) < 100


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3))
def test_no_part_of_a_stop_string_is_sent_and_all_before_it_is(chunks, stops):
    whole, filter_, sent, met = "".join(chunks), StopStrings(stops), "", None
    for chunk in chunks:
        text, met = filter_.add(chunk, True)
        sent += text
        if met:
            break
        assert not filter_.held or any(stop.startswith(filter_.held) for stop in stops)
    if ends := [whole.index(stop) + len(stop) for stop in stops if stop in whole]:
        assert sent + met == whole[: min(ends)]
    else:
        assert (sent + filter_.held, met) == (whole, None)


def test_a_chat_has_one_bos_and_transformers_ids_whether_content_is_a_string_or_parts(tiny):
    template = Tokenizer(tiny()).chat_template
    messages = [{"role": "user", "content": "abc\n{{ 1 + 1 }}"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("abc", "{{ 1 + 1 }}")]}]
    expected = AutoTokenizer.from_pretrained(tiny()).apply_chat_template(messages, add_generation_prompt=True)
    for conversation in (messages, parts):
        assert template.encode(template.render(conversation, None, 99), 99) == expected["input_ids"]
    assert expected["input_ids"].count(BOS) == 1


@pytest.mark.parametrize(
    ("messages", "variables", "message"),
    [
        ([], None, "at least one"),
        ([{"content": "a"}], None, "role"),
        ([{"role": "user"}], None, "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "must all be text"),
        ([{"role": "judge", "content": "a"}], None, "no judges"),
        ([{"role": "user", "content": "a"}], {"chat_template": "{{ 1 }}"}, "may not set chat_template"),
    ],
)
def test_a_bad_chat_is_named(tiny, messages, variables, message):
    with pytest.raises(RequestError, match=message):
        Tokenizer(tiny()).chat_template.render(messages, variables, 99)
