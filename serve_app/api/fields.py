"""Classifies the known request fields of OpenAI, Anthropic and vLLM.

A request type rejects a field in `NEUTRAL_VALUES` that it does not declare, so that no API ignores another API's field.
"""

from typing import Any

# Fields that do not change the response.
IGNORED_FIELDS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "stream_options"),
    *("speed", "inference_geo", "diagnostics", "billing_policy", "server_timeout_minutes"),
    *("access_programs", "storage_routing", "background_options", "client_metadata"),
    *("fallbacks", "fallback_credit_token"),  # for a refusal by Anthropic's policy, which never occurs here
}
# An empty list counts as absent, except in these fields, where it would allow no output at all.
CONSTRAINT_FIELDS = {
    *("guided_choice", "guided_json", "guided_regex", "guided_grammar"),
    *("structured_outputs", "allowed_token_ids"),
}

_VLLM_FIELDS = (
    *("allowed_token_ids", "bad_words", "logits_processors", "prompt_logprobs", "logprob_token_ids"),
    *("truncate_prompt_tokens", "prompt_embeds", "repetition_detection", "chat_template", "documents"),
    *("structured_outputs", "structural_tag", "guided_whitespace_pattern", "thinking_token_budget"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_CHAT_FIELDS = (
    *("messages", "prompt", "max_tokens", "max_completion_tokens", "response_format", "reasoning_effort"),
    *("tools", "functions", "audio", "web_search_options", "moderation"),
)
_RESPONSES_FIELDS = (
    *("input", "instructions", "max_output_tokens", "max_tool_calls", "include", "image"),
    *("previous_response_id", "conversation", "context_management"),
)
_MESSAGES_FIELDS = ("system", "stop_sequences", "output_format", "container", "mcp_servers", "thread", "compaction")
_FLAGS_OFF_BY_DEFAULT = (
    *("use_beam_search", "return_tokens_as_token_ids", "return_token_ids", "background"),
    *("echo", "add_special_tokens", "logprobs", "continue_final_message"),
)
_FLAGS_ON_BY_DEFAULT = ("include_reasoning", "add_generation_prompt")
_OPTION_OBJECTS = ("mm_processor_kwargs", "kv_transfer_params", "vllm_xargs", "reasoning", "thinking", "output_config")

# For each field, the values that request nothing and are therefore accepted.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys((*_VLLM_FIELDS, *_CHAT_FIELDS, *_RESPONSES_FIELDS, *_MESSAGES_FIELDS), ()),
    **dict.fromkeys(_FLAGS_OFF_BY_DEFAULT, (False,)),
    **dict.fromkeys(_FLAGS_ON_BY_DEFAULT, (True,)),
    **dict.fromkeys(_OPTION_OBJECTS, ({},)),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True,),
    "resumption": ({"type": "disabled"},),
    "suffix": ("",),
    "text": ({}, {"format": {"type": "text"}}),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}
