"""Structured output: valid by the jsonschema package, and equal to transformers' under a matcher with no shortcuts."""

import calendar
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import templates
from helpers.common import thorough
from helpers.doubles import Oracle, saved_head
from helpers.drafters import DRAFTERS, engine_for
from helpers.loopback import serving
from helpers.schemas import DIGIT, PERSON, SCHEMAS, WORD, check_valid, record
from helpers.tiny import END, VOCAB, random_tokens, reference_reply, save_model, stock_model
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from drafthead.eval.recordings import Recorder
from drafthead.eval.sweep import Sweep
from drafthead.inference.adaptive import AdaptivePolicy
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.inference.drafters.structured import constrain
from drafthead.inference.engine import Engine
from drafthead.inference.grammar import Grammar, Grammars, Vocabulary, reply_grammar
from drafthead.inference.grammar_matcher import GrammarMatcher
from drafthead.inference.json_schema import MAX_PROPERTIES, MAX_SCHEMA_BYTES
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, TreeConfig, fixed_tree
from drafthead.inference.replay import FeatureRecorder, Replay
from drafthead.inference.replay import record as record_replies
from drafthead.inference.sampler import Sampler, rejection
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.tree import Node
from drafthead.runtime.errors import InputError

SAMPLINGS = [SamplingParams(), SamplingParams(temperature=1.2, top_p=0.9, seed=3, repetition_penalty=1.2)]
CHAT = templates.chat_with(templates.PLAIN)


class Silent(Drafter):
    """All its drafts come from the grammar."""


def requests_for(target):
    grammars = Grammars(target.model_info)
    return [
        Request(random_tokens(5 + 3 * index, index), 100, params, grammar=grammars.json_schema(schema))
        for index, schema in enumerate(SCHEMAS)
        for params in SAMPLINGS
    ]


def allowed_after(grammar, tokens):
    """From a new matcher each time, which is never rolled back."""
    matcher = LLMatcher(grammar.vocabulary.tokenizer, grammar.lark)
    assert matcher.consume_tokens(list(tokens))
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:VOCAB] > 0


def accepts(grammar, text):
    tokens = CHAT.tokenizer.encode(text, add_special_tokens=False)
    matcher = grammar.start.deep_copy()
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


@pytest.fixture(scope="module")
def plain(target):
    return Engine(target).run(requests_for(target))


def test_plain_replies_are_valid_and_are_those_of_transformers_under_the_same_masks(plain, model_folder):
    model = stock_model(model_folder())
    for reply in plain:
        request = reply.request
        assert reply.finish_reason == "stop" and not any(reply.accepted)
        check_valid(CHAT.decode_text(reply.tokens), request.grammar.schema)

        def mask(ids, scores, request=request):
            allowed = allowed_after(request.grammar, ids[0, len(request.prompt) :].tolist())
            return scores.masked_fill(~torch.tensor(allowed), -torch.inf)

        if not request.sampling_params.temperature:
            assert reply.tokens == reference_reply(model, request.prompt, 100, logits_processor=[mask])


@pytest.mark.parametrize("kind", ["eagle3", "merged", *map(thorough, ("dflash", "medusa", "suffix", "lookahead"))])
def test_no_drafter_batch_or_preemption_changes_a_token(kind, target, plain):
    free_text = Request(random_tokens(9), 30)
    expected = [reply.tokens for reply in (*plain, *Engine(target).run([free_text]))]
    for policy in (FixedPolicy(fixed_tree(8)), FixedPolicy(fixed_tree(chain=3)), AdaptivePolicy(fixed_tree(12))):
        engine = Engine(target, DRAFTERS[kind](target), policy, 8, limits=Limits(prefill_chunk=16))
        replies = [engine.add(request) for request in (*requests_for(target), free_text)]
        for step, _ in enumerate(engine.steps(replies)):
            engine.scheduler.preempt(engine.scheduler.running[:1] * (step % 5 == 0))
        assert [reply.tokens for reply in replies] == expected and engine.scheduler.preemptions
        assert policy.learns or sum(len(reply.accepted) for reply in replies) < 0.7 * sum(map(len, expected))


def test_a_recurrent_target_and_sampled_chains_keep_to_the_grammar(target, target_of):
    recurrent = target_of("lfm2")
    requests = requests_for(recurrent)[:2]
    drafted = engine_for(recurrent, Silent(), 2).run(requests)
    assert [each.tokens for each in drafted] == [each.tokens for each in Engine(recurrent).run(requests)]
    assert all(max(each.accepted) > 1 for each in drafted)
    policy, sampler = FixedPolicy(fixed_tree(rule="rejection")), Sampler(target.model_info, rejection)
    for reply in Engine(target, DRAFTERS["eagle3"](target), policy, 4, sampler).run(requests_for(target)):
        check_valid(CHAT.decode_text(reply.tokens), reply.request.grammar.schema)


def test_what_is_forced_takes_one_round_and_plain_decoding_drafts_nothing(target):
    request = Request([5, 6], 60, grammar=Grammars(target.model_info).json_schema({"const": {"the": "cat sat"}}))
    (drafted,) = engine_for(target, Silent(), nodes=16).run([request])
    assert CHAT.decode(drafted.tokens) == '{"the": "cat sat"}<|end|>' and len(drafted.accepted) == 1
    for drafter in (None, FeatureRecorder([1])):
        assert not engine_for(target, drafter, nodes=16).run([request])[0].drafted


def test_every_node_is_allowed_on_its_own_path_and_right_drafts_survive(target, plain):
    for reply in plain[:4]:
        grammar, checked = reply.request.grammar, []

        class Checked(FixedPolicy):
            def prune(self, tree, grammar=grammar, checked=checked):
                paths = [list(engine.scheduler.running[0].tokens)]  # noqa: B023
                for node in tree.nodes[0][1:]:
                    checked.append(allowed_after(grammar, paths[node.parent])[node.token])
                    paths.append([*paths[node.parent], node.token])
                return tree

        engine = Engine(target, Oracle(reply.request.prompt + reply.tokens), Checked(fixed_tree(24)))
        (drafted,) = engine.run([reply.request])
        assert drafted.tokens == reply.tokens and checked and all(checked)
        assert len(drafted.accepted) < len(engine_for(target, Silent(), nodes=24).run([reply.request])[0].accepted)


def test_a_quote_that_a_head_expects_becomes_the_token_that_closes_the_string_there():
    tokenizer = CHAT.tokenizer.train_new_from_iterator(['{"a": "x", "b": "y"} -", -"}'] * 9, 280)
    grammar = Grammars(type(CHAT)(tokenizer, CHAT.end_tokens, {})).json_schema(record(a=WORD, b=WORD))
    for start, drafted in (('{"a": "x', '", "b": "'), ('{"a": "x", "b": "y', '"}')):
        reply, (quote,) = (tokenizer.encode(text, add_special_tokens=False) for text in (start, '"'))
        matcher = GrammarMatcher(grammar, reply, len(tokenizer))
        _, *nodes = constrain([Node(reply[-1]), Node(quote, 0, -0.1)], matcher, TreeConfig(9, 9, chain=True))
        assert tokenizer.decode([node.token for node in nodes]) == drafted and nodes[0].token != quote


@pytest.mark.parametrize("template", [templates.PLAIN, templates.OPENS_THINKING])
def test_masks_do_not_depend_on_the_paths_that_were_visited_before(template):
    luck, chat = random.Random(0), templates.chat_with(template)
    prompt = chat.encode_prompt([templates.user("Hi")])
    for schema in [*SCHEMAS, {"type": "object"}]:
        grammar = reply_grammar(chat, prompt, schema)
        reply = chat.tokenizer.encode("Hm</think" * (template != templates.PLAIN), add_special_tokens=False)
        matcher = GrammarMatcher(grammar, reply, VOCAB)
        reply += chat.tokenizer.encode(">" * bool(reply), add_special_tokens=False)
        for _ in range(12):
            paths = [()]
            for _ in range(6):
                allowed = matcher.mask(path := luck.choice(paths)).allowed
                assert (allowed == allowed_after(grammar, [*reply, *path])).all()
                paths += [(*path, token) for token in [int(luck.choice(allowed.nonzero()[0]))] if token != END]
            reply += luck.choice(paths)


def test_a_branch_does_not_get_the_mask_of_a_sibling_that_is_as_far_into_another_string():
    """The strings are an array's item and an object's key, so only the tokens that close them tell them apart."""
    texts = [b"</s>", b'{"a": [', b'["x', b'{"x', b'",', b'":', *(bytes([byte]) for byte in range(256))]

    class Pieces:
        tokens, eos_token_id, bos_token_id, special_token_ids = texts, 0, None, (0,)

        def __call__(self, text):
            return [6 + byte for byte in text]

    tokenizer = LLTokenizer(TokenizerWrapper(Pieces()))
    start = LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema({"type": "object"}, {"whitespace_flexible": True}))
    matcher = GrammarMatcher(Grammar("", start, Vocabulary(tokenizer)), [1], len(texts))
    assert [matcher.mask((token,)).allowed[4:6].tolist() for token in (2, 3)] == [[True, False], [False, True]]


def test_replay_and_the_tuners_sweep_give_the_live_rounds(target, tmp_path):
    choice, trees = (
        DrafterChoice([str(saved_head(target, tmp_path))], target.model_info),
        [fixed_tree(3), fixed_tree(12)],
    )
    recorder = Recorder(target, choice.build(target).layers, 4, tmp_path / "recordings")
    requests = [replace(each, prompt=[7, 8, 9]) for each in requests_for(target)[:4]]  # only the grammars differ
    recorder.recordings(requests[:2])
    recordings = recorder.recordings(requests)
    swept = zip(*map(Sweep(choice, target, trees).run, recordings), strict=True)
    for tree, rounds in zip(trees, swept, strict=True):
        live = [each.accepted for each in Engine(target, choice.build(target), FixedPolicy(tree)).run(requests)]
        replayed = Replay(target, choice.build(target), FixedPolicy(tree), 4).replay(recordings)
        assert live == [each.accepted for each in replayed] == [each.accepted for each in rounds]


def test_a_recorded_reply_that_leaves_the_grammar_is_still_drafted(target):
    (recording,) = record_replies(target, [Request([5, 6, 7], 20, end_tokens=frozenset())], (), 1)
    foreign = replace(recording, request=replace(recording.request, grammar=Grammars(CHAT).json_schema(PERSON)))
    (replayed,) = Replay(target, Oracle([5, 6, 7, *recording.tokens]), FixedPolicy(fixed_tree(8))).replay([foreign])
    assert replayed.tokens == recording.tokens and len(replayed.accepted) < 10


def test_spare_logits_several_end_tokens_and_the_targets_bans_leave_a_reply_valid(tmp_path):
    folder = save_model(tmp_path, vocab_size=VOCAB + 70)
    letter = CHAT.tokenizer.convert_tokens_to_ids("e")  # an end token that is ordinary text
    settings = {"eos_token_id": [END, letter], "no_repeat_ngram_size": 1, "stop_strings": [":"]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    target, schema = load_target(ModelInfo(str(folder)), "float32", "cpu"), record(a=WORD, b=WORD)
    bias = {letter: 100.0, VOCAB + 5: 100.0}
    request = Request([5, 6], 60, grammar=Grammars(target.model_info).json_schema(schema), logit_bias=bias)
    reply, endless = engine_for(target, Silent(), 2).run([request, replace(request, end_tokens=frozenset())])
    assert reply.tokens.index(letter) == len(reply.tokens) - 1 and max(reply.tokens) < VOCAB
    check_valid(CHAT.decode(reply.tokens[:-1]), schema)
    assert len(endless.tokens) == 60 and set(endless.tokens[len(reply.tokens) :]) <= {END, letter}


def test_a_grammar_that_fails_in_mid_reply_ends_its_own_request_alone(target, plain):
    vocabulary, lark = Grammars(target.model_info).vocabulary, 'start: "ab" /[a-z]{40}x[a-z]{40}/'
    start = LLMatcher(vocabulary.tokenizer, lark, log_level=0, limits=LLParserLimits(max_lexer_states=25))
    engine = engine_for(target, Silent(), 2)
    doomed = engine.add(Request([5, 6], 90, grammar=Grammar(lark, start, vocabulary)))
    other = engine.add(plain[0].request)
    while not (doomed.finish_reason and other.finish_reason):
        try:
            engine.step()
        except InputError as error:
            assert "cannot go on" in str(error)
            engine.recover()
    assert doomed.finish_reason == "error" and doomed.tokens and other.tokens == plain[0].tokens


@pytest.mark.parametrize(
    ("template", "options", "good", "bad"),
    [
        (templates.PLAIN, {}, ["7"], ["<think>a</think>7", " 7", "7 "]),
        (templates.STRIPS_THINKING, {}, ["7", "<think>{ or 8?</think>\n\n7"], ["<think>7", "Hm 7"]),
        (templates.OPENS_THINKING, {}, ["so\n</think>7"], ["7", "a</think>b</think>7"]),
        (templates.THINKS_LAST, {"enable_thinking": False}, ["7"], ["<think>a</think>7"]),
    ],
)
def test_a_target_that_reasons_may_do_so_before_the_json(template, options, good, bad):
    chat = templates.chat_with(template, **options)
    grammar = reply_grammar(chat, chat.encode_prompt([templates.user("Hi")]), DIGIT)
    assert [text for text in good + bad if accepts(grammar, text)] == good


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"enum": ["x" * MAX_SCHEMA_BYTES]}, "limit is"),
        ({"anyOf": [{}] * (MAX_SCHEMA_BYTES + 1)}, "Shorten"),
        (nested(70), "nested"),
        ({"allOf": [{"required": list(map(str, range(MAX_PROPERTIES)))}, record(a=WORD)]}, "properties"),
        ({"pattern": "(" * 999 + ")" * 999}, "nested paren"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"const": "\ud800"}, "not valid JSON"),
        ([], "must be an object"),
        ({"type": "text"}, "Invalid type"),
        ({"$ref": "#"}, "no text"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        (record(id={"enum": [[2**53 + 1]]}), "rounded"),
        ({"type": "integer", "minimum": 2**53 + 1}, "rounded"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [DIGIT, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}, "anyOf"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_in_one_line(schema, words):
    with pytest.raises(InputError, match=words) as refusal:
        Grammars(CHAT).json_schema(schema)
    assert len(str(refusal.value)) < 400 and "\n" not in str(refusal.value)


def test_an_unknown_format_is_an_annotation_and_equal_schemas_are_compiled_once():
    schema = record(format={"type": "string", "format": "binary"}, value={"const": {"format": "x"}})
    grammar = Grammars(CHAT).json_schema(schema)
    assert accepts(grammar, '{"format": "a", "value": {"format": "x"}}') and "binary" in json.dumps(schema)
    assert Grammars(CHAT).json_schema(json.loads(json.dumps(schema))).start is grammar.start
    assert accepts(Grammars(CHAT).json_schema(nested(60)), "[[]]")


def test_a_long_chain_of_references_compiles_and_none_is_fetched(tmp_path):
    def link(index):
        return json.loads('{"items":' * 50 + f'{{"$ref":"#/$defs/{index + 1}"}}' + "}" * 50)

    chain = {"$ref": "#/$defs/0", "$defs": {str(index): link(index) for index in range(100)} | {"100": {}}}
    assert accepts(Grammars(CHAT).json_schema(chain), "[[1]]")
    (tmp_path / "schema.json").write_text("{}")
    asked = []
    with serving(lambda request, _: asked.append(request.path) or (200, {}, {})) as url:
        for elsewhere in (f"{url}/schema.json", (tmp_path / "schema.json").as_uri()):
            with pytest.raises(InputError):
                Grammars(CHAT).json_schema({"$ref": elsewhere})
    assert not asked


def test_a_date_is_one_of_the_calendar():
    date, moment = (Grammars(CHAT).json_schema({"type": "string", "format": kind}) for kind in ("date", "date-time"))
    for year in (0, 4, 1900, 1996, 2000, 2024, 2026):
        for month, day in ((1, 31), (2, 9), (2, 19), (2, 28), (2, 29), (2, 30), (4, 31), (11, 30), (12, 31)):
            text, exists = f"{year:04}-{month:02}-{day:02}", year > 0 and day <= calendar.monthrange(year, month)[1]
            assert accepts(date, f'"{text}"') == accepts(moment, f'"{text}T10:00:00Z"') == exists


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.001", "0.5"], ["0", "0.0"]),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True, "maximum": 1.25}, ["1.1"], ["1"]),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.01"], ["-0", "0"]),
        ({"type": "integer", "minimum": 0, "maximum": 2**53 + 3}, [str(2**53)], [str(2**53 + 4)]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}, ["-7", str(2**62)], [str(2**64)]),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, ["-7.5"], []),
        ({"format": "date", "pattern": "-29$"}, ['"2024-02-29"'], ['"2023-02-29"', '"2024-02-28"']),
        ({"format": "time"}, ['"10:00:59Z"'], ['"10:00:60Z"']),
        ({"format": "date-time"}, ['"2024-12-31T10:00:59.5+01:00"'], ['"2024-12-31T10:00:60Z"']),
    ],
)
def test_no_value_just_outside_a_range_or_a_format_is_allowed(schema, good, bad):
    grammar = Grammars(CHAT).json_schema(schema)
    assert [text for text in good + bad if accepts(grammar, text)] == good
