"""Real programs' schemas compile, hostile ones are refused, and an answer that has begun runs to its end."""

import decimal
import enum
import json
import pathlib
import re
import uuid
from typing import Literal

import numpy as np
import psutil
import pydantic
import pytest

from hocket import RequestError, StructuredOutputsParams
from hocket.runtime.frontend.grammar import trial
from hocket.runtime.frontend.grammar.framing import Framing
from hocket.runtime.http.bodies import Function
from hocket.runtime.http.tools import calls_schema
from support.grammars import Vocabulary, advance, allowed_tokens


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    vocabulary = Vocabulary(tmp_path_factory.mktemp("text"))
    yield vocabulary
    vocabulary.grammars.close()


def compiled(vocabulary, **constraint):
    return vocabulary.grammars.compile(StructuredOutputsParams(**constraint), Framing())


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


UUID4 = "123e4567-e89b-42d3-a456-426614174000"
TYPES = {  # a type, a value of it, and a value that is not
    "set": (set[int], [1, 2], ["a"]),
    "Path": (pathlib.Path, "/a/b", 1),
    "bytes": (bytes, "abc", 1),
    "Base64Bytes": (pydantic.Base64Bytes, "YWI=", "YWI"),
    "UUID4": (pydantic.UUID4, UUID4, str(uuid.UUID(UUID4, version=1))),
    "Decimal": (decimal.Decimal, 1.5, []),
    "SecretStr": (pydantic.SecretStr, "a", 1),
    "dict[Literal]": (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}),
    "dict[Enum]": (dict[Color, int], {"red": 1}, {"green": 1}),
}


@pytest.mark.parametrize(("kind", "right", "wrong"), TYPES.values(), ids=TYPES)
def test_pydantics_schemas_admit_what_pydantic_does_alone_and_as_a_tool(vocabulary, kind, right, wrong):
    model = pydantic.create_model("Arguments", value=(kind, ...))
    model.model_validate_json(json.dumps({"value": right}))
    with pytest.raises(pydantic.ValidationError):
        model.model_validate_json(json.dumps({"value": wrong}))
    alone = compiled(vocabulary, json=model.model_json_schema())
    as_a_tool = compiled(vocabulary, json=calls_schema([Function("f", model.model_json_schema())], several=False))
    for value, fits in ((right, True), (wrong, False)):
        assert vocabulary.admits(alone, json.dumps({"value": value})) == fits
        assert vocabulary.admits(as_a_tool, json.dumps({"name": "f", "arguments": {"value": value}})) == fits


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string", "format": "email", "pattern": r"^(?!\.)[^@]+@"}, "a@b.org", "a"),
        ({"type": "string", "pattern": r"^[\w-.[]+\(?=$"}, "a-.[(=", "a b"),
        ({"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!-$)\d*$"}]}, 1.5, "a"),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"y": 1}),
        ({"type": "integer", "not": {"const": 3}, "if": {"minimum": 5}, "then": {"multipleOf": 2}}, 4, "a"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}, -(2**62), 2**64),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, 1.5, "a"),
        (
            {"properties": {"pattern": {"const": {"pattern": "(?=a)"}}}},
            {"pattern": {"pattern": "(?=a)"}},
            {"pattern": {}},
        ),
    ],
    ids=["lookahead", "class", "option", "key-pattern", "unknown", "oneOf", "uint64", "float64", "data"],
)
def test_beside_a_keyword_that_cannot_be_enforced_the_others_are(vocabulary, schema, right, wrong):
    grammar = compiled(vocabulary, json=schema)
    assert vocabulary.admits(grammar, json.dumps(right)) and not vocabulary.admits(grammar, json.dumps(wrong))


def test_an_object_may_have_thousands_of_optional_properties(vocabulary):
    schema = {"type": "object", "properties": {f"key{number}": {"type": "integer"} for number in range(2500)}}
    assert vocabulary.admits(compiled(vocabulary, json=schema), '{"key7": 1, "key2400": 2}')


def test_an_ambiguous_regex_runs_to_its_end_with_the_whole_vocabulary(vocabulary):
    """With this small vocabulary, it takes longer lines than with a real one to pass llguidance's default limits."""
    assert vocabulary.admits(compiled(vocabulary, regex=r"(.{1,160}\n?){1,20}"), "abc def ghi é jkl. " * 30)


def test_an_answer_whose_masks_exceed_the_limits_goes_on_in_single_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "STEP_LEXER_FUEL", 20_000)
    vocabulary = Vocabulary(tmp_path)
    regex = r"([^\n!]{1,20} ?){1,10}!é"
    grammar = compiled(vocabulary, regex=regex).copy()
    vocabulary.grammars.close()
    generator = np.random.default_rng(0)
    while not grammar.bytewise:
        advance(grammar, int(generator.choice(allowed_tokens(grammar))))
    answer = vocabulary.random_answer(grammar, generator, max_tokens=1000)
    assert re.fullmatch("[^\n!]{1,210}!é", answer)  # Python would backtrack without end on the regex itself.


def nested_dicts(depth):
    inner = nested_dicts(depth - 1) if depth else {}
    return {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": inner}


@pytest.mark.parametrize(
    "constraint", [{"regex": r"\w" * 400_000}, {"json": nested_dicts(60)}], ids=["large-classes", "exponential"]
)
def test_a_costly_constraint_is_refused_and_costs_this_process_no_memory(vocabulary, constraint):
    compiled(vocabulary, regex="a")
    before = psutil.Process().memory_info().rss
    with pytest.raises(RequestError, match="too complex"):
        compiled(vocabulary, **constraint)
    assert psutil.Process().memory_info().rss - before < 2**26
    assert vocabulary.admits(compiled(vocabulary, regex="b+"), "bb")


def test_closing_ends_the_process_that_tries_grammars(tmp_path):
    vocabulary = Vocabulary(tmp_path)
    before = set(psutil.Process().children())
    compiled(vocabulary, regex="a")
    compiled(vocabulary, regex="b")
    (child,) = set(psutil.Process().children()) - before
    vocabulary.grammars.close()
    assert not child.is_running()
