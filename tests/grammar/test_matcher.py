import random

import numpy as np
import pytest
from llguidance import LLParserLimits
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from actors.errors import RequestError
from actors.grammar import matcher as matcher_module
from actors.protocol.request import GrammarSpec
from tests.grammar.helpers import INTEGER, STRING, GrammarHarness, make_object_schema, to_json

PEOPLE_SCHEMA = {"type": "array", "items": make_object_schema(name=STRING, age=INTEGER, city=STRING)}
NAMES = ["John Doe", "Jane Smith", "Bob Johnson", "Alice Brown", "Eve Wilson", "Sarah Lee"]
CITIES = ["Paris", "New York"]
PEOPLE = [{"name": name, "age": 20 + 7 * index, "city": CITIES[index % 2]} for index, name in enumerate(NAMES)]


def make_biased_logits(harness, tokens):
    logits = np.random.default_rng(0).random(harness.vocab_size)
    logits[tokens] += 100
    return lambda: logits


def test_matcher_finishes_with_logits_biased_towards_whitespace(smollm_harness):
    get_logits = make_biased_logits(
        smollm_harness, [token for text in (" ", "\n", "\t", "  ") for token in smollm_harness.encode(text)]
    )
    assert (
        smollm_harness.generate(smollm_harness.make_matcher(make_object_schema(a=INTEGER)), get_logits, 32).count(" ")
        == 1
    )
    matcher = smollm_harness.make_matcher({"type": "object"}, text='{"a": [1')
    assert not any(smollm_harness.decode([token]).isspace() for token in smollm_harness.get_allowed_tokens(matcher))


def test_matcher_masks_stop_tokens_until_value_is_complete(tiny_harness):
    stop_token_ids = [
        tiny_harness.eos_token_id,
        tiny_harness.vocabulary.control_token_ids["<end>"],
        *tiny_harness.encode("x"),
    ]
    assert not set(stop_token_ids) & set(
        tiny_harness.get_allowed_tokens(tiny_harness.make_matcher(STRING, stop_token_ids, '"a'))
    )
    for stop_token_id in stop_token_ids:
        matcher = tiny_harness.make_matcher(INTEGER, stop_token_ids, "12")
        assert matcher.is_accepting
        assert not matcher.is_finished
        assert set(stop_token_ids) <= set(tiny_harness.get_allowed_tokens(matcher))
        matcher.accept_token(stop_token_id)
        assert matcher.is_finished


def test_matcher_allows_eos_that_is_not_a_stop_token(tiny_harness):
    assert tiny_harness.eos_token_id in tiny_harness.get_allowed_tokens(tiny_harness.make_matcher(INTEGER, [], "12"))


def test_matcher_finishes_closed_value_without_eos(tiny_harness):
    assert tiny_harness.make_matcher(make_object_schema(a=INTEGER), text='{"a": 1}').is_finished


def test_matcher_treats_required_stop_token_as_text(tiny_harness):
    stop_token_ids = tiny_harness.encode("x") + tiny_harness.encode("z")
    matcher = tiny_harness.make_matcher(GrammarSpec("regex", "xyz"), stop_token_ids)
    assert matcher.get_jump_forward_tokens() == []
    assert tiny_harness.generate(matcher, make_biased_logits(tiny_harness, stop_token_ids), 10) == "xyz"


def test_matcher_allows_stop_token_that_grammar_names(tiny_harness):
    end_token_id = tiny_harness.vocabulary.control_token_ids["<end>"]
    matcher = tiny_harness.make_matcher(GrammarSpec("grammar", "start: /[0-9]+/ <end>"), [end_token_id], "1")
    assert end_token_id in tiny_harness.get_allowed_tokens(matcher)
    assert tiny_harness.eos_token_id not in tiny_harness.get_allowed_tokens(matcher)
    matcher.accept_token(end_token_id)
    assert matcher.is_finished


@pytest.mark.parametrize("text", ["a<eos>b <think> c", "e\u0301 stays decomposed"])
def test_matcher_does_not_normalize_forced_text(tiny_harness, text):
    matcher = tiny_harness.make_matcher({"const": text})
    assert tiny_harness.generate(matcher, make_biased_logits(tiny_harness, []), 99) == to_json(text)


def test_matcher_masks_control_and_padding_tokens_in_string(tiny_harness):
    allowed = tiny_harness.get_allowed_tokens(tiny_harness.make_matcher(STRING, text='"'))
    assert max(allowed) < tiny_harness.vocabulary.tokenizer.vocab_size < tiny_harness.vocab_size
    assert not set(allowed) & set(tiny_harness.vocabulary.control_token_ids.values())


def test_matcher_reports_mask_failure_as_error(smollm_harness, monkeypatch):
    healthy_matcher = smollm_harness.make_matcher(INTEGER)
    monkeypatch.setattr(matcher_module, "_PARSER_LIMITS", LLParserLimits(step_max_items=2))
    failing_matcher = smollm_harness.make_matcher({"type": "array"})
    masks = smollm_harness.compute_masks([(failing_matcher, []), (healthy_matcher, [])])
    assert np.flatnonzero(masks[0]).tolist() == [smollm_harness.eos_token_id]
    assert failing_matcher.get_jump_forward_tokens() == failing_matcher.propose_draft() == []
    assert not failing_matcher.is_finished
    with pytest.raises(RequestError) as error_info:
        failing_matcher.accept_token(smollm_harness.eos_token_id)
    assert error_info.value.status == 400
    assert "too complex" in error_info.value.message
    assert masks[1, smollm_harness.encode("7")[0]]


def test_matcher_reports_dead_end_missed_by_random_walk(tiny_harness):
    matcher = tiny_harness.make_matcher(GrammarSpec("grammar", 'start: /a{99}/ stuck\nstuck: stuck "b"'), text="a" * 99)
    with pytest.raises(RequestError, match="dead end") as error_info:
        matcher.accept_token(tiny_harness.get_allowed_tokens(matcher)[0])
    assert error_info.value.status == 400


@pytest.mark.parametrize(
    "suffix",
    [
        'stuck\nstuck: stuck "b"',
        "EMPTY\nEMPTY: /a+/ & /a*b/",
        '<think> stuck\nstuck: stuck "b"',
        "item+ /./\nitem: /b*/ <eos>",
        '/b?/ %json {"type": "integer"}?\n%ignore /b/',
    ],
)
def test_matcher_reports_a_late_dead_end_as_an_invalid_request(tiny_harness, suffix):
    grammar = tiny_harness.compile(GrammarSpec("grammar", f"start: /7{{60}}/ {suffix}"))
    rng = random.Random(0)
    preferred_tokens = [tiny_harness.eos_token_id, *tiny_harness.encode("b")]
    statuses = set()
    for _ in range(30):
        matcher = tiny_harness.backend.create_matcher(grammar, [])
        try:
            for _ in range(70):
                allowed = tiny_harness.get_allowed_tokens(matcher)
                matcher.accept_token(
                    rng.choice([token for token in preferred_tokens if token in allowed] + allowed[:1])
                )
                if matcher.is_finished:
                    break
        except RequestError as error:
            statuses.add(error.status)
    assert statuses == {400}


def test_matcher_rejects_a_token_id_beyond_the_models_vocabulary(tiny_tokenizer_directory, tiny_harness):
    last_token = tiny_harness.vocabulary.tokenizer.vocab_size - 1
    grammar = tiny_harness.compile(GrammarSpec("grammar", f"start: <[{last_token}]>"))
    with pytest.raises(RequestError) as error_info:
        GrammarHarness(tiny_tokenizer_directory, last_token).backend.create_matcher(grammar, [])
    assert error_info.value.status == 400


def test_matcher_does_not_jump_forward_in_client_grammar(tiny_harness):
    for suffix in ('"abc"', '/a+/ "ab"'):  # with jump-forward on, the first fails before the second can hang
        client_spec = GrammarSpec("grammar", f'start: /[b-z]+/ | "1" {suffix}')
        for spec in (
            client_spec,
            GrammarSpec("grammar", "start: @answer", content_constraint=client_spec, is_server_generated=True),
        ):
            matcher = tiny_harness.make_matcher(spec, text="1")
            assert matcher.get_jump_forward_tokens() == []
            assert tiny_harness.encode("a")[0] in tiny_harness.get_allowed_tokens(matcher)


def test_matcher_rejects_forbidden_token(tiny_harness):
    with pytest.raises(RequestError, match="failed during generation"):
        tiny_harness.make_matcher(INTEGER, text="a")


def test_matcher_draft_rows_equal_sequential_masks_and_keep_state(smollm_harness):
    stop_token_ids = smollm_harness.encode("Doe")[:1]
    tokens = smollm_harness.encode(to_json(PEOPLE[:2]))
    reference_matcher = smollm_harness.make_matcher(PEOPLE_SCHEMA, stop_token_ids)
    expected = []
    for token in tokens:
        expected.append(smollm_harness.compute_masks([(reference_matcher, [])])[0])
        reference_matcher.accept_token(token)
    valid_draft_matcher = smollm_harness.make_matcher(PEOPLE_SCHEMA, stop_token_ids)
    invalid_draft_matcher = smollm_harness.make_matcher(PEOPLE_SCHEMA, stop_token_ids)
    no_draft_matcher = smollm_harness.make_matcher(PEOPLE_SCHEMA, stop_token_ids)
    masks = smollm_harness.compute_masks(
        [
            (invalid_draft_matcher, [*smollm_harness.encode("}"), smollm_harness.eos_token_id]),
            (no_draft_matcher, []),
            (valid_draft_matcher, tokens[:-1]),
        ]
    )
    assert (masks[4:] == expected).all()
    assert (masks[[0, 3]] == expected[0]).all()
    assert (smollm_harness.compute_masks([(valid_draft_matcher, []), (invalid_draft_matcher, [])]) == expected[0]).all()


@pytest.mark.parametrize("eos_reference", ["<|im_end|>", "<[0-5]>"])
def test_matcher_draft_rows_continue_after_eos_that_grammar_names(smollm_harness, eos_reference):
    spec = GrammarSpec("grammar", f"start: /a+/ {eos_reference} /b+/")
    eos_token_id = smollm_harness.eos_token_id
    # Only the second EOS finishes the sequence.
    draft = [*smollm_harness.encode("a"), eos_token_id, *smollm_harness.encode("b"), eos_token_id]
    matcher = smollm_harness.make_matcher(spec, text="a")
    masks = smollm_harness.compute_masks([(matcher, draft)])
    for mask, token_id in zip(masks[:-1], draft, strict=True):
        assert np.flatnonzero(mask).tolist() == smollm_harness.get_allowed_tokens(matcher)
        matcher.accept_token(token_id)
    assert matcher.is_finished


def test_matcher_jump_forward_tokens_equal_single_token_masks(smollm_harness):
    rng = random.Random(0)
    num_forced = 0
    for _ in range(60):
        text = "".join(rng.choices(["name", " ", "  ", "_id", "123", "é", "🫠", "'s", "...", '"', "\n", "ing"], k=8))
        grammar = smollm_harness.compile(make_object_schema(**{text: {"const": text}}))
        jump_forward_matcher = smollm_harness.backend.create_matcher(grammar, [])
        reference_matcher = smollm_harness.backend.create_matcher(grammar, [])
        while not jump_forward_matcher.is_finished:
            forced = jump_forward_matcher.get_jump_forward_tokens()
            num_forced += len(forced)
            for token in forced or smollm_harness.get_allowed_tokens(jump_forward_matcher)[:1]:
                assert not forced or smollm_harness.get_allowed_tokens(reference_matcher) == [token]
                jump_forward_matcher.accept_token(token)
                reference_matcher.accept_token(token)
    assert num_forced > 1000


def test_matcher_jump_forward_uses_canonical_tokenization(smollm_harness):
    schema = make_object_schema(first_name=STRING)
    assert smollm_harness.make_matcher(schema).get_jump_forward_tokens() == smollm_harness.encode('{"first_name":')


def test_matcher_counts_valid_tokens_up_to_forbidden_or_stop_token(smollm_harness):
    (one,) = smollm_harness.encode("1")
    (two,) = smollm_harness.encode("2")
    (letter,) = smollm_harness.encode("a")
    matcher = smollm_harness.make_matcher(INTEGER, [two])
    assert [matcher.count_valid_tokens(tokens) for tokens in ([], [one, one, letter, one], [one, two])] == [0, 2, 1]


@pytest.mark.parametrize(
    ("schema", "text", "draft"),
    [
        (PEOPLE_SCHEMA, '[{"name": "Ann', '", "age": '),
        (PEOPLE_SCHEMA, '[{"name": "Ann", "age": 31', ', "city": "'),
        (PEOPLE_SCHEMA, '[{"name": "Ann", "age": 31, "city": "Rome', '"}, {"name": "'),
        ({**PEOPLE_SCHEMA, "maxItems": 1}, '[{"name": "Ann", "age": 31, "city": "Rome', '"}]'),
        (PEOPLE_SCHEMA, '[{"name": "Ann' + " and so on" * 20, ""),
        ({"properties": {"a": STRING, "b": make_object_schema(c=INTEGER)}}, '{"a": "x \\"}', ""),
        ({"properties": {"a": STRING, "b": make_object_schema(c=INTEGER)}}, '{"a": "x \\"} y', '", "b": {"c": '),
        ({}, '[{"id": 1, "tag": "x"}, {"id": 2', ', "tag": "'),
    ],
)
def test_matcher_draft_ends_value_and_starts_next(smollm_harness, schema, text, draft):
    assert smollm_harness.make_matcher(schema, text=text).propose_draft() == smollm_harness.encode(draft)


def test_matcher_draft_finds_schema_inside_free_text(smollm_harness):
    spec = GrammarSpec(
        "grammar", "start: /(?s:.*)/ <|im_start|> @b", (("a", "{}"), ("b", to_json(PEOPLE_SCHEMA["items"])))
    )
    matcher = smollm_harness.make_matcher(spec, text='Maybe {"x": "')
    for token in [smollm_harness.vocabulary.control_token_ids["<|im_start|>"], *smollm_harness.encode('{"name": "Ann')]:
        matcher.accept_token(token)
    assert smollm_harness.decode(matcher.propose_draft()) == b'", "age": '


def test_matcher_speculation_saves_two_thirds_of_passes_on_records(smollm_harness):
    stats = smollm_harness.replay(smollm_harness.compile(PEOPLE_SCHEMA), to_json(PEOPLE))
    assert stats.num_tokens == len(smollm_harness.encode(to_json(PEOPLE)))
    assert stats.num_tokens > 3 * stats.num_forward_passes


def test_matcher_speculation_never_changes_mask(tiny_harness):
    rng = random.Random(0)
    control_token_ids = list(tiny_harness.vocabulary.control_token_ids.values())
    spec = GrammarSpec("grammar", "start: /[ab]*/ <think> @p <think> /c+/ <end>", (("p", to_json(PEOPLE_SCHEMA)),))
    grammar = tiny_harness.compile(spec)
    for _ in range(20):
        stop_token_ids = [tiny_harness.vocabulary.control_token_ids["<end>"]]
        speculative_matcher = tiny_harness.backend.create_matcher(grammar, stop_token_ids)
        reference_matcher = tiny_harness.backend.create_matcher(grammar, stop_token_ids)
        while not reference_matcher.is_finished:
            allowed = tiny_harness.get_allowed_tokens(reference_matcher)
            random_tokens = rng.choices(
                [
                    rng.choice(allowed),
                    rng.randrange(tiny_harness.vocab_size),
                    tiny_harness.vocab_size - 1,
                    *control_token_ids,
                ],
                k=2,
            )
            draft = (
                rng.choice(
                    [
                        speculative_matcher.get_jump_forward_tokens(),
                        speculative_matcher.propose_draft(0.01),
                        [rng.choice(allowed)],
                    ]
                )
                + random_tokens
            )
            speculative_matcher.count_valid_tokens(draft)
            assert np.flatnonzero(tiny_harness.compute_masks([(speculative_matcher, draft)])[0]).tolist() == allowed
            terminator_tokens = [
                token for token in allowed if tiny_harness.vocabulary.get_token_bytes(token) in (b'"', b"]")
            ]
            token = rng.choice(terminator_tokens if terminator_tokens and rng.random() < 0.3 else allowed)
            speculative_matcher.accept_token(token)
            reference_matcher.accept_token(token)
        assert speculative_matcher.is_finished


@pytest.mark.parametrize("legacy", [True, False])
def test_matcher_forces_no_leading_space_with_sentencepiece(tmp_path, legacy):
    vocab = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", '"', '▁"', "a"]
    tokenizer = Tokenizer(
        models.BPE({token: index for index, token in enumerate(vocab)}, [("▁", '"')], byte_fallback=True)
    )
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(vocab[:2])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    harness = GrammarHarness(tmp_path, len(vocab))
    value = {"a": ["é a", "</s>"]}
    assert harness.generate(harness.make_matcher({"const": value}), make_biased_logits(harness, []), 99) == to_json(
        value
    )
