"""An engine client that returns predefined tokens."""

import asyncio
import threading

from tokenizers import Tokenizer

from actors.protocol.request import CompiledGrammar, ModelInfo, SequenceOutput, TokenLogprob
from serve_app.engine_client import READY_STATUS

MAX_MODEL_LEN = 2048
EOS_TOKEN_ID = 2
# Markers for `FakeEngineClient.set_output`.
HANG = object()  # `read` blocks forever
GRAMMAR_END = object()  # the sequence finishes with `stop` and no stop token


def make_logprob(token_id, position, num_top_logprobs):
    """The top token is 100 at even positions and `token_id` at odd ones. Ranks below the fifth have logprob -inf."""
    max_logprob = -0.1 - position / 1000
    ranked_token_ids = [other_id for other_id in range(100, 125) if other_id != token_id]
    rank = 1 if position % 2 == 0 else 0
    ranked_token_ids.insert(rank, token_id)
    logprobs = [max_logprob - offset for offset in range(5)] + [float("-inf")] * 20
    return TokenLogprob(logprobs[rank], ranked_token_ids[:num_top_logprobs], logprobs[:num_top_logprobs])


class FakeOutputStream:
    def __init__(self, engine, request):
        self.cache_status = engine.cache_status
        self.stop_calls = []
        self.closed = threading.Event()
        self.sequences = [self._generate_outputs(index, sequence) for index, sequence in enumerate(request.sequences)]
        self._engine = engine

    def _generate_outputs(self, index, sequence):
        params = sequence.sampling_params
        engine = self._engine
        items = engine.outputs[index % len(engine.outputs)]
        output = SequenceOutput(index, [], num_cached_tokens=engine.num_cached_tokens)
        if params.prompt_logprobs is not None:
            output.prompt_logprobs = [
                make_logprob(token_id, position, params.prompt_logprobs)
                for position, token_id in enumerate(sequence.prompt_token_ids[1:], 1)
            ]
        max_tokens = MAX_MODEL_LEN - len(sequence.prompt_token_ids) if params.max_tokens is None else params.max_tokens
        for position in range(max_tokens):
            item = items[position] if position < len(items) else engine.eos_token_id
            if not isinstance(item, int):
                yield item  # an exception or `HANG`, either of which ends the stream
            output.token_ids.append(item)
            if params.logprobs is not None:
                logprob = make_logprob(item, len(sequence.prompt_token_ids) + position, params.logprobs)
                output.logprobs = [*(output.logprobs or []), logprob]
            if item in params.stop_token_ids or items[position + 1 : position + 2] == [GRAMMAR_END]:
                output.finish_reason = "stop"
                break
            if len(output.token_ids) == engine.tokens_per_output and position < max_tokens - 1:
                yield output
                output = SequenceOutput(index, [])
        output.finish_reason = output.finish_reason or "length"
        yield output

    async def read(self):
        await asyncio.sleep(0)
        # In reverse order, because an engine guarantees no order among sequences.
        outputs = [output for sequence in reversed(self.sequences) if (output := next(sequence, None))]
        for output in outputs:
            if isinstance(output, Exception):
                raise output
        if not outputs or HANG in outputs:
            await asyncio.Future()
        return outputs

    def stop(self, index, num_tokens):
        self.stop_calls.append((index, num_tokens))

    def close(self):
        assert not self.closed.is_set()
        self.closed.set()


class FakeEngineClient:
    """Records the arguments of the last `compile_grammar` and `submit_request` calls as attributes."""

    def __init__(self, model_directory):
        self.tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
        self.eos_token_id = EOS_TOKEN_ID
        self.reset()

    def reset(self):
        self.status = READY_STATUS
        self.compile_error = None
        self.cache_status = "miss"
        self.num_cached_tokens = 0
        self.tokens_per_output = 1
        self.grammar_spec = None
        self.compile_tenant = None
        self.request = None
        self.cache_policy = None
        self.output_stream = None
        self.output_streams = []
        self.set_output("ok")

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def set_output(self, *outputs):
        """Set one output per choice. Each is a text, or a list of texts, token ids, exceptions and markers."""
        self.outputs = [self._tokenize_output(output) for output in outputs]

    def _tokenize_output(self, output):
        if isinstance(output, str):
            return self.encode(output)
        items = []
        for item in output:
            items += self.encode(item) if isinstance(item, str) else [item]
        return items

    @property
    def prompt_text(self):
        return self.tokenizer.decode(self.request.sequences[0].prompt_token_ids, skip_special_tokens=False)

    @property
    def sampling_params(self):
        return self.request.sequences[0].sampling_params

    def get_status(self):
        return self.status

    async def get_model_info(self):
        padded_vocab_size = self.tokenizer.get_vocab_size() + 8
        return ModelInfo(MAX_MODEL_LEN, padded_vocab_size, "weights")

    async def compile_grammar(self, spec, tenant):
        if self.compile_error:
            raise self.compile_error
        self.grammar_spec = spec
        self.compile_tenant = tenant
        return CompiledGrammar(spec.text)

    async def submit_request(self, request, cache_policy):
        self.request = request
        self.cache_policy = cache_policy
        self.output_stream = FakeOutputStream(self, request)
        self.output_streams.append(self.output_stream)
        return self.output_stream
