import asyncio
import contextlib
import functools
import json

import psutil
import pytest

from actors.errors import RequestError
from actors.grammar import fork_client
from actors.grammar.cache import GrammarCache, compute_cache_key
from actors.grammar.fork_client import CompilerService
from actors.protocol.request import CompiledGrammar, GrammarSpec
from actors.settings import Settings

FAST_SPEC = GrammarSpec("json", '{"type": "integer"}')
# Checking the constant against the pattern takes exponential time, in native code.
SLOW_SPEC = GrammarSpec("json", json.dumps({"const": "a" * 200 + "!", "pattern": "^(a|aa|aaa)+$"}))
MEMORY_INTENSIVE_SPEC = GrammarSpec(
    "json", json.dumps({"oneOf": [{"required": [str(index)]} for index in range(20_000)]})
)


def compile_for_tenant(service, spec, tenant=""):
    return service.compile("m", spec, tenant)


def run_scenario(tokenizer_directory, run_requests, **limits):
    service = CompilerService(
        Settings(models=[{"model": str(tokenizer_directory), "served_model_name": "m"}], grammar=limits)
    )
    with contextlib.closing(service):
        asyncio.run(asyncio.wait_for(run_requests(functools.partial(compile_for_tenant, service)), 120))


def find_fork_server():
    return next(child for child in psutil.Process().children() if fork_client.FORK_SERVER_MODULE in child.cmdline())


async def wait_until(condition):
    """`run_scenario` applies the timeout."""
    while not condition():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("spec", "limits"),
    [
        (SLOW_SPEC, {"compile_timeout_s": 0.6}),
        (MEMORY_INTENSIVE_SPEC, {"compile_timeout_s": 1000, "compile_memory_bytes": 2**25}),
    ],
)
def test_compiler_service_limit_fails_only_offending_compilation(tiny_tokenizer_directory, spec, limits):
    async def run_requests(compile_spec):
        slow_result, fast_result = await asyncio.gather(
            compile_spec(spec), compile_spec(FAST_SPEC), return_exceptions=True
        )
        assert slow_result.status == 400
        assert "too costly" in slow_result.message
        assert isinstance(fast_result, CompiledGrammar)
        await wait_until(lambda: not find_fork_server().children())

    run_scenario(tiny_tokenizer_directory, run_requests, **limits)


def test_compiler_service_slow_compilation_blocks_no_other_and_is_cancellable(tiny_tokenizer_directory):
    async def run_requests(compile_spec):
        waiters = [asyncio.create_task(compile_spec(SLOW_SPEC)) for _ in range(2)]
        await asyncio.sleep(0.01)
        assert await compile_spec(FAST_SPEC)
        await wait_until(lambda: len(find_fork_server().children()) == 1)
        assert not any(waiter.done() for waiter in waiters)
        for waiter in waiters:
            waiter.cancel()
        await wait_until(lambda: not find_fork_server().children())

        find_fork_server().kill()
        with pytest.raises(RequestError, match='"enum" at # is empty'):
            await compile_spec(GrammarSpec("json", '{"enum": []}'))

    run_scenario(tiny_tokenizer_directory, run_requests, compile_timeout_s=1000)


@pytest.mark.parametrize("fast_tenant", ["other", "same"])
def test_compiler_service_runs_fast_schema_before_burst_of_slow_grammars(
    tiny_tokenizer_directory, monkeypatch, fast_tenant
):
    """Check the start order in the first tier, which does not depend on the machine's load."""
    slow_specs = [GrammarSpec("json", SLOW_SPEC.text.replace("!", f"!{index}")) for index in range(20)]
    first_tier_specs = []
    send_request = fork_client._ForkServerClient._send_request

    def record_request(client, request):
        if request.cpu_timeout_s == fork_client._FAST_TIER_TIMEOUTS_S[0]:
            first_tier_specs.append(request.spec)
        return send_request(client, request)

    async def run_requests(compile_spec):
        slow_tasks = [asyncio.create_task(compile_spec(spec, "same")) for spec in slow_specs]
        await wait_until(lambda: first_tier_specs)
        assert isinstance(await compile_spec(FAST_SPEC, fast_tenant), CompiledGrammar)
        assert first_tier_specs.index(FAST_SPEC) <= 2
        assert not any(task.done() for task in slow_tasks)

    monkeypatch.setattr(fork_client._ForkServerClient, "_send_request", record_request)
    run_scenario(tiny_tokenizer_directory, run_requests, compile_timeout_s=1000)


def test_grammar_cache_does_not_coalesce_across_tenants():
    async def compile_immediately():
        return CompiledGrammar("x")

    async def run_requests():
        cache = GrammarCache(25_000)
        queued = asyncio.create_task(cache.get_or_compile(b"key", "busy", asyncio.Future))
        await asyncio.sleep(0)
        assert await asyncio.wait_for(cache.get_or_compile(b"key", "idle", compile_immediately), 60) == CompiledGrammar(
            "x"
        )
        assert await cache.get_or_compile(b"key", "third", asyncio.Future) == CompiledGrammar("x")
        assert not queued.done()

    asyncio.run(run_requests())


def test_compiler_service_accepts_deep_grammar_and_rejects_stack_overflow(tiny_tokenizer_directory, tiny_harness):
    def make_rule_chain(length):
        rules = "".join(f'\nr{index}: "a" r{index + 1} | "b"' for index in range(length))
        return GrammarSpec("grammar", f'start: r0{rules}\nr{length}: "c"')

    async def run_requests(compile_spec):
        grammar = await compile_spec(make_rule_chain(4000))
        matcher = await asyncio.to_thread(tiny_harness.backend.create_matcher, grammar, [])
        assert tiny_harness.encode("b")[0] in tiny_harness.get_allowed_tokens(matcher)
        with pytest.raises(RequestError, match="nest too deeply"):
            await compile_spec(make_rule_chain(40_000))

    run_scenario(tiny_tokenizer_directory, run_requests)


def test_grammar_cache_coalesces_equal_specs_and_evicts():
    calls = []

    async def run_requests():
        cache = GrammarCache(25_000)

        def start_lookup(key, error=None):
            async def compile_spec():
                calls.append(key)
                await asyncio.sleep(0.01)
                if error:
                    raise error
                return CompiledGrammar("x" * 10_000)

            return asyncio.create_task(cache.get_or_compile(key, "", compile_spec))

        cancelled_waiter = start_lookup("a")
        remaining_waiter = start_lookup("a")
        await asyncio.sleep(0)
        cancelled_waiter.cancel()
        await remaining_waiter
        for key in "bacab":
            await start_lookup(key)
        for key, status in [("invalid", 400), ("unavailable", 503)] * 2:
            with pytest.raises(RequestError):
                await start_lookup(key, RequestError("no", status))

    asyncio.run(run_requests())
    assert calls == ["a", "b", "c", "b", "invalid", "unavailable", "unavailable"]


def test_cache_key_depends_on_property_order_and_model():
    forward = GrammarSpec("json", '{"properties": {"a": true, "b": true}}')
    backward = GrammarSpec("json", '{"properties": {"b": true, "a": true}}')
    keys = {compute_cache_key("m", forward), compute_cache_key("m", backward), compute_cache_key("n", forward)}
    assert len(keys) == 3
