import functools
import json
from dataclasses import dataclass

import numpy as np

from actors.errors import RequestError
from actors.grammar.compiler import compile_grammar
from actors.grammar.matcher import GrammarBackend
from actors.grammar.vocabulary import Vocabulary
from actors.protocol.request import CompiledGrammar, GrammarSpec

INTEGER = {"type": "integer"}
STRING = {"type": "string"}


def to_json(value):
    return json.dumps(value, ensure_ascii=False)


def make_object_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@dataclass
class ReplayStats:
    num_tokens: int = 0
    num_forward_passes: int = 0
    num_computed_positions: int = 0


class GrammarHarness:
    """The compiler and the engine's grammar backend for one tokenizer."""

    def __init__(self, tokenizer_directory, vocab_size):
        self.vocab_size = vocab_size
        self.vocabulary = Vocabulary(tokenizer_directory)
        self.backend = GrammarBackend(tokenizer_directory, vocab_size)
        self.eos_token_id = self.vocabulary.eos_token_id
        self.encode = self.vocabulary.tokenizer.tokenize_str
        self.decode = self.vocabulary.tokenizer.decode_bytes
        self._get_initial_automaton = functools.lru_cache(4)(self._create_automaton)

    def _create_automaton(self, definition):
        return self.backend.create_matcher(CompiledGrammar(definition), []).automaton

    def compile(self, constraint):
        """Compile a `GrammarSpec` or a JSON schema."""
        spec = constraint if isinstance(constraint, GrammarSpec) else GrammarSpec("json", json.dumps(constraint))
        return compile_grammar(spec, self.vocabulary)

    def make_matcher(self, constraint, stop_token_ids=(), text=""):
        """Return a matcher that has accepted `text`."""
        matcher = self.backend.create_matcher(self.compile(constraint), list(stop_token_ids))
        for token in self.encode(text):
            matcher.accept_token(token)
        return matcher

    def compute_masks(self, items):
        """Return the rows of `fill_bitmasks` as booleans."""
        bitmasks = self.backend.fill_bitmasks(items)
        return np.unpackbits(bitmasks.view(np.uint8), axis=1, bitorder="little")[:, : self.vocab_size].astype(bool)

    def get_allowed_tokens(self, matcher):
        return np.flatnonzero(self.compute_masks([(matcher, [])])[0]).tolist()

    def accepts(self, grammar, text):
        if not self._matches_definition(grammar, text):
            return False
        if grammar.probe_definition:
            matcher = self.backend.create_matcher(grammar, [])
            try:
                for token in self.encode(text):
                    matcher.accept_token(token)
            except RequestError:
                return False
        return True

    def _matches_definition(self, grammar, text):
        automaton = self._get_initial_automaton(grammar.definition).deep_copy()
        tokens = self.encode(text)
        num_consumed = automaton.try_consume_tokens(tokens)
        assert not automaton.is_error(), automaton.get_error()
        return num_consumed == len(tokens) and automaton.is_accepting()

    def generate(self, matcher, get_logits, max_tokens):
        """Decode greedily, as the engine does. Return the text, or None if it is unfinished after `max_tokens`."""
        tokens = []
        while not matcher.is_finished and len(tokens) < max_tokens:
            mask = self.compute_masks([(matcher, [])])[0]
            token = int(np.where(mask, get_logits(), -np.inf).argmax())
            assert mask[token]
            matcher.accept_token(token)
            tokens.append(token)
        if not matcher.is_finished:
            return None
        if tokens and tokens[-1] in matcher.stop_token_ids:
            tokens.pop()
        return self.decode(tokens).decode()

    def replay(self, grammar, text, min_probability=0.1):
        """Simulate a model that outputs `text`, with jump-forward decoding and drafts."""
        matcher = self.backend.create_matcher(grammar, [])
        text_bytes = text.encode()
        stats = ReplayStats()
        canonical_tokens_by_offset = {}
        offset = 0
        for token in self.encode(text):
            canonical_tokens_by_offset[offset] = token
            offset += len(self.vocabulary.get_token_bytes(token))
        remaining_bytes = text_bytes

        def accept_token(token):
            nonlocal remaining_bytes
            matcher.accept_token(token)
            remaining_bytes = remaining_bytes.removeprefix(self.vocabulary.get_token_bytes(token))
            stats.num_tokens += 1

        while remaining_bytes:
            jump_forward_tokens = matcher.get_jump_forward_tokens()
            for token in jump_forward_tokens:
                accept_token(token)
            draft = []
            if remaining_bytes:
                draft = matcher.propose_draft(min_probability)
                stats.num_forward_passes += 1
            stats.num_computed_positions += len(jump_forward_tokens) + 1 + len(draft)
            for draft_token in [*draft, None]:
                if not remaining_bytes:
                    break
                token = canonical_tokens_by_offset.get(len(text_bytes) - len(remaining_bytes))
                if token is None:
                    token = self.encode(remaining_bytes.decode(errors="ignore")[:32])[0]
                accept_token(token)
                if token != draft_token:
                    break
        return stats
