import random
from collections import Counter

from actors.protocol.request import EngineRequest, ImageInput, ImagePlaceholder, SamplingParams, SequenceRequest
from serve_app.dispatch.prefix_affinity import PrefixAffinity, hash_prefixes

SYSTEM_PROMPT = list(range(100))


def make_request(num_tokens, seed, prefix=()):
    """Prompts with the same `seed` are prefixes of each other."""
    token_ids = random.Random(seed).choices(range(1000), k=num_tokens)
    return EngineRequest("request", [SequenceRequest([*prefix, *token_ids], SamplingParams())])


def test_prefix_affinity_keeps_conversation_on_replica_until_overloaded():
    affinity = PrefixAffinity()
    assert affinity.select_replica(make_request(60, seed=1), {"a": 1, "b": 0}) == "b"
    assert affinity.select_replica(make_request(120, seed=1), {"a": 10, "b": 14}) == "b"
    assert affinity.select_replica(make_request(180, seed=1), {"a": 10, "b": 30}) == "a"
    assert affinity.select_replica(make_request(240, seed=1), {"a": 3, "b": 0}) == "a"


def test_prefix_affinity_balances_load_with_shared_system_prompt():
    affinity = PrefixAffinity()
    loads = Counter(a=0, b=0, c=0)
    for seed in range(90):
        replica_id = affinity.select_replica(make_request(40, seed, prefix=SYSTEM_PROMPT), loads)
        loads[replica_id] += 1
    assert max(loads.values()) - min(loads.values()) <= 1


def test_prefix_hashes_differ_from_first_token_of_different_image():
    def hash_with_image(digest):
        request = make_request(64, seed=1)
        request.sequences[0].image_placeholders = [ImagePlaceholder(0, 32, 50)]
        request.images = [ImageInput(digest, b"", 1, 1)]
        return hash_prefixes(request)

    assert hash_with_image(b"a") == hash_with_image(b"a")
    shared_hashes = hash_with_image(b"a").items() & hash_with_image(b"b").items()
    assert sorted(length for length, _ in shared_hashes) == [16, 32]


def test_prefix_affinity_instances_agree_on_unseen_long_prefix():
    loads = dict.fromkeys("abcd", 0)
    expected = [PrefixAffinity().select_replica(make_request(300, seed), loads) for seed in range(30)]
    actual = [PrefixAffinity().select_replica(make_request(900, seed), loads) for seed in range(30)]
    assert actual == expected
    assert set(expected) == set(loads)
