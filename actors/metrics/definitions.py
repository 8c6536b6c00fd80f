"""The Prometheus metrics of one replica, under vLLM's names where vLLM has an equivalent."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from actors.protocol.engine import EngineHeartbeat

disable_created_metrics()

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
COUNT_BUCKETS = tuple(2**exponent for exponent in range(15))


class _MetricFactory:
    """Creates metrics in `registry`, labeled with `model_name`."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self._registry = registry
        self._model_name = model_name

    def create_counter(self, name: str, description: str) -> Counter:
        return Counter(name, description, ["model_name"], registry=self._registry).labels(self._model_name)

    def create_counters(self, name: str, description: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        """Return one counter for each of the `values` of `label`."""
        family = Counter(name, description, ["model_name", label], registry=self._registry)
        return {value: family.labels(self._model_name, value) for value in values}

    def create_gauge(self, name: str, description: str) -> Gauge:
        return Gauge(name, description, ["model_name"], registry=self._registry).labels(self._model_name)

    def create_histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        family = Histogram(name, description, ["model_name"], registry=self._registry, buckets=buckets)
        return family.labels(self._model_name)


class EngineMetrics:
    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        factory = _MetricFactory(registry, model_name)
        self._num_running = factory.create_gauge("vllm:num_requests_running", "Running sequences.")
        self._num_waiting = factory.create_gauge("vllm:num_requests_waiting", "Sequences waiting to be scheduled.")
        self._kv_cache_usage = factory.create_gauge("vllm:kv_cache_usage_perc", "Fraction of KV cache blocks in use.")
        self._prompt_tokens = factory.create_counter("vllm:prompt_tokens", "Prompt tokens admitted.")
        self._prefix_cache_queries = factory.create_counter(
            "vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache."
        )
        self._prefix_cache_hits = factory.create_counter(
            "vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache."
        )
        self._generated_tokens = factory.create_counter("vllm:generation_tokens", "Tokens generated.")
        self._preemptions = factory.create_counter("vllm:num_preemptions", "Sequences preempted to free the KV cache.")
        self._draft_tokens = factory.create_counter("vllm:spec_decode_num_draft_tokens", "Draft tokens verified.")
        self._accepted_tokens = factory.create_counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self._jump_forward_tokens = factory.create_counter(
            "headrace:forced_tokens", "Jump-forward tokens, which a grammar determined without sampling."
        )
        self._sequence_steps = factory.create_counter(
            "headrace:sequence_passes", "Forward passes that sampled a token, counted per sequence."
        )
        self._queue_time = factory.create_histogram(
            "vllm:request_queue_time_seconds", "Time until a sequence is first scheduled.", LATENCY_BUCKETS
        )
        self._batch_tokens = factory.create_histogram("vllm:iteration_tokens_total", "Tokens per step.", COUNT_BUCKETS)
        self._batch_size = factory.create_histogram("headrace:batch_size", "Sequences per step.", COUNT_BUCKETS)

    def record(self, heartbeat: EngineHeartbeat) -> None:
        scheduler_stats = heartbeat.scheduler_stats
        self._num_running.set(scheduler_stats.num_running)
        self._num_waiting.set(scheduler_stats.num_waiting)
        self._kv_cache_usage.set(scheduler_stats.kv_cache_usage)

        iteration_stats = heartbeat.iteration_stats
        self._prompt_tokens.inc(iteration_stats.num_prompt_tokens)
        self._prefix_cache_queries.inc(iteration_stats.num_prompt_tokens)
        self._prefix_cache_hits.inc(iteration_stats.num_cached_tokens)
        self._generated_tokens.inc(iteration_stats.num_generated_tokens)
        self._preemptions.inc(iteration_stats.num_preemptions)
        self._draft_tokens.inc(iteration_stats.num_draft_tokens)
        self._accepted_tokens.inc(iteration_stats.num_accepted_tokens)
        self._jump_forward_tokens.inc(iteration_stats.num_jump_forward_tokens)
        self._sequence_steps.inc(iteration_stats.num_sequence_steps)
        for queue_time_s in iteration_stats.queue_times_s:
            self._queue_time.observe(queue_time_s)
        for token_count in iteration_stats.batch_token_counts:
            self._batch_tokens.observe(token_count)
        for sequence_count in iteration_stats.batch_sequence_counts:
            self._batch_size.observe(sequence_count)


class IngressMetrics:
    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        factory = _MetricFactory(registry, model_name)
        self.time_to_first_token = factory.create_histogram(
            "vllm:time_to_first_token_seconds", "Time from dispatch to the first token (TTFT).", LATENCY_BUCKETS
        )
        self.time_per_output_token = factory.create_histogram(
            "vllm:request_time_per_output_token_seconds",
            "A request's mean time per output token after the first (TPOT).",
            LATENCY_BUCKETS,
        )
        self.e2e_latency = factory.create_histogram(
            "vllm:e2e_request_latency_seconds", "Time from dispatch to the last token.", LATENCY_BUCKETS
        )
        self.finish_reason_counters = factory.create_counters(
            "vllm:request_success", "Finished sequences.", "finished_reason", ("stop", "length", "abort", "error")
        )
        self.response_cache_counters = factory.create_counters(
            "headrace:response_cache_requests",
            "Requests by response cache result.",
            "result",
            ("hit", "miss", "bypass"),
        )
        self.grammar_counters = factory.create_counters(
            "headrace:grammar_requests", "Grammars requested.", "result", ("ok", "refused")
        )
        self.grammar_compile_time = factory.create_histogram(
            "headrace:grammar_compile_seconds", "Time to get a compiled grammar, including cache hits.", LATENCY_BUCKETS
        )
        self.failovers = factory.create_counter("headrace:failovers", "Requests resumed after a replica failure.")
        self.model_ready = factory.create_gauge("headrace:model_ready", "1 if the model is ready, otherwise 0.")


class RequestMetrics:
    """The HTTP requests of an ingress replica. `model_name` is empty for a request that resolved no model."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests = Counter(
            "headrace:requests", "HTTP requests.", ["model_name", "key_name", "route", "status"], registry=registry
        )
        self._latency = Histogram(
            "headrace:request_duration_seconds",
            "Time from a request's arrival to its last byte.",
            ["model_name", "route"],
            registry=registry,
            buckets=LATENCY_BUCKETS,
        )
        self._tokens = Counter(
            "headrace:usage_tokens",
            "Tokens in responses' usage.",
            ["model_name", "key_name", "type"],
            registry=registry,
        )

    def record_request(self, model_name: str, key_name: str, route: str, status: int, latency_s: float) -> None:
        self._requests.labels(model_name, key_name, route, status).inc()
        self._latency.labels(model_name, route).observe(latency_s)

    def record_usage(
        self, model_name: str, key_name: str, num_prompt_tokens: int, num_cached_tokens: int, num_output_tokens: int
    ) -> None:
        """`num_prompt_tokens` includes `num_cached_tokens`."""
        self._tokens.labels(model_name, key_name, "prompt").inc(num_prompt_tokens)
        self._tokens.labels(model_name, key_name, "cached").inc(num_cached_tokens)
        self._tokens.labels(model_name, key_name, "output").inc(num_output_tokens)
