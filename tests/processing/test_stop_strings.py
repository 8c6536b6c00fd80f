"""The stop string matcher, against a naive search."""

import random

from serve_app.processing.stop_strings import StopStringMatcher


def test_stop_string_matcher_matches_naive_search_with_minimal_buffering():
    rng = random.Random(0)

    def generate_string(max_length):
        return "".join(rng.choices("ab^]\\-", k=rng.randint(1, max_length)))

    for _ in range(2000):
        stop_strings = [generate_string(4) for _ in range(rng.randint(1, 6))]
        matcher = StopStringMatcher(stop_strings)
        text = ""
        emitted_text = ""
        buffered_text = ""
        for _ in range(8):
            chunk = generate_string(3)
            text += chunk
            new_text, buffered_text, match = matcher.split_at_stop(buffered_text + chunk)
            emitted_text += new_text
            match_offsets = [text.find(string) for string in stop_strings if string in text]
            assert bool(match) == bool(match_offsets)
            if match:
                assert emitted_text == text[: min(match_offsets)]
                assert text.startswith(match, len(emitted_text))
                break
            suffixes = [text[start:] for start in range(len(text) + 1)]
            stop_prefixes = [suffix for suffix in suffixes if any(string.startswith(suffix) for string in stop_strings)]
            assert buffered_text == stop_prefixes[0]
            assert emitted_text + buffered_text == text
