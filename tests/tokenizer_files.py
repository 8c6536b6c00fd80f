"""Tokenizer directories of each type that checkpoints use.

`HUB_REPOSITORIES` are published files, which `make model` downloads. The others are gated or unavailable in CI, so they
are built with the published pipeline, added tokens and token ids, around SmolLM2's real merges.
"""

import functools
import json
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

HUB_REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",  # byte-level BPE
    "whisper": "openai/whisper-tiny",  # byte-level BPE, with 1,608 added tokens of which most are not special
    "t5": "google-t5/t5-small",  # SentencePiece Unigram, without byte fallback
}
# The tokenizers that can encode any text, which excludes T5's.
TOKENIZER_NAMES = ["smollm2", "whisper", "qwen3", "tekken", "gemma3", "mistral", "llama2"]

_NUM_MERGES = 6000
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_CHAT_TEMPLATE = "{{ bos_token }}{% for message in messages %}[{{ message.content }}]{% endfor %}"
_TIKTOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_MISTRAL_CONTROL_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"),
]


@functools.cache
def get_tokenizer_directory(name):
    """Return a directory that all tests share and none may modify. `write_tokenizer` makes a private one."""
    if name in HUB_REPOSITORIES:
        return Path(hf_hub_download(HUB_REPOSITORIES[name], "tokenizer.json", local_files_only=True)).parent
    return write_tokenizer(name, Path(_get_temporary_directory().name) / name)


def write_tokenizer(name, directory, special_tokens=(), ordinary_tokens=()):
    """Write the tokenizer `name` to `directory`, with additional tokens such as a tool call format's tags."""
    if name in HUB_REPOSITORIES:
        source_directory = get_tokenizer_directory(name)
        tokenizer = Tokenizer.from_file(str(source_directory / "tokenizer.json"))
        config = json.loads((source_directory / "tokenizer_config.json").read_text())
    else:
        tokenizer, config = _BUILDERS[name]()
    tokenizer.add_special_tokens(list(special_tokens))
    _add_ordinary_tokens(tokenizer, ordinary_tokens)
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"), pretty=False)
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": _CHAT_TEMPLATE} | config))
    if name == "tekken":  # transformers reads these two fields to decide whether the pattern is wrong
        (directory / "config.json").write_text(json.dumps({"model_type": "mistral3", "transformers_version": "4.50.0"}))
    return directory


@functools.cache
def _get_temporary_directory():
    return tempfile.TemporaryDirectory(prefix="tokenizers-")


@functools.cache
def _read_merges():
    merges = json.loads((get_tokenizer_directory("smollm2") / "tokenizer.json").read_text())["model"]["merges"]
    return [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges[:_NUM_MERGES]]


def _add_ordinary_tokens(tokenizer, contents):
    tokenizer.add_tokens([AddedToken(content, normalized=False, special=False) for content in contents])


def _build_bpe(tokens, merges, **options):
    unique_tokens = dict.fromkeys([*tokens, *(left + right for left, right in merges)])
    return Tokenizer(models.BPE({token: index for index, token in enumerate(unique_tokens)}, merges, **options))


def _add_bos_processor(tokenizer, bos_token):
    special_tokens = [(bos_token, tokenizer.token_to_id(bos_token))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos_token} $A", special_tokens=special_tokens)


def _build_byte_level(leading_tokens, **options):
    tokenizer = _build_bpe([*leading_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())], _read_merges(), **options)
    split = pre_tokenizers.Split(Regex(_TIKTOKEN_PATTERN), "isolated")
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _build_sentencepiece(leading_tokens, leading_merges=(), strips_space=True):
    merges = [(left.replace("Ġ", "▁"), right.replace("Ġ", "▁")) for left, right in _read_merges()]
    merges = [(left, right) for left, right in merges if (left + right).replace("▁", "").isascii()]
    merges = [(left, right) for left, right in merges if not left.startswith("▁▁") and not right.startswith("▁")]
    characters = ["▁", "é", *map(chr, range(ord("!"), ord("~") + 1))]
    tokens = [*leading_tokens, *_BYTE_TOKENS, *characters]
    tokenizer = _build_bpe(tokens, [*leading_merges, *merges], unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if strips_space:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _build_qwen3():
    """Build Qwen3's tokenizer, whose tags are added tokens that are not special, with ids after the BPE vocabulary."""
    tokenizer = _build_byte_level([])
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = ["<tool_call>", "</tool_call>", "<|fim_prefix|>", "<tool_response>", "</tool_response>"]
    _add_ordinary_tokens(tokenizer, [*tags, "<think>", "</think>"])
    return tokenizer, {"eos_token": "<|im_end|>"}


def _build_tekken():
    """Build Mistral Small 3.1's tokenizer, which was published with tiktoken's pattern instead of Mistral's."""
    reserved_tokens = [f"<SPECIAL_{index}>" for index in range(len(_MISTRAL_CONTROL_TOKENS), 1000)]
    control_tokens = [*_MISTRAL_CONTROL_TOKENS, *reserved_tokens]
    # transformers checks the pattern only in a vocabulary of more than 100,000 tokens.
    filler_tokens = [f"Ġfiller{index}" for index in range(94_000)]
    tokenizer = _build_byte_level([*control_tokens, *filler_tokens], ignore_merges=True)
    tokenizer.add_special_tokens(control_tokens)
    _add_bos_processor(tokenizer, "<s>")
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>"}


def _build_gemma3():
    """Ids 107 to 137 are runs of newlines, 138 to 167 runs of `▁`, and HTML tags follow. All are added tokens."""
    special_tokens = ["<pad>", "<eos>", "<bos>", "<unk>"]
    reserved_tokens = ["<mask>", "[multimodal]", *(f"<unused{index}>" for index in range(99))]
    turn_tokens = ["<start_of_turn>", "<end_of_turn>"]
    newline_runs = ["\n" * length for length in range(1, 32)]
    space_runs = ["▁" * length for length in range(2, 32)]
    elements = ["table", "caption", "thead", "tbody", "tr", "th", "td", "h1", "strong", "b", "i", "s", "code"]
    html_tags = [f"<{slash}{element}>" for element in elements for slash in ("", "/")]
    text_tokens = [*newline_runs, *space_runs, *html_tags, "\t", "\t\t"]
    tokenizer = _build_sentencepiece(
        [*special_tokens, *reserved_tokens, *turn_tokens, *text_tokens],
        leading_merges=[(run[:-1], "▁") for run in reversed(space_runs)],
        strips_space=False,
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens([*special_tokens, *turn_tokens])
    _add_ordinary_tokens(tokenizer, [*reserved_tokens, *text_tokens])
    _add_bos_processor(tokenizer, "<bos>")
    return tokenizer, {"bos_token": "<bos>", "eos_token": "<eos>"}


def _build_mistral():
    """Build Mistral 7B v0.3's tokenizer, whose pre-tokenizer prepends a space."""
    tokenizer = _build_sentencepiece(_MISTRAL_CONTROL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(_MISTRAL_CONTROL_TOKENS)
    _add_bos_processor(tokenizer, "<s>")
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>"}


def _build_llama2():
    """Build the legacy SentencePiece conversion, whose normalizer prepends a space."""
    special_tokens = ["<unk>", "<s>", "</s>"]
    tokenizer = _build_sentencepiece(special_tokens)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(special_tokens)
    _add_bos_processor(tokenizer, "<s>")
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>"}


_BUILDERS = {
    "qwen3": _build_qwen3,
    "tekken": _build_tekken,
    "gemma3": _build_gemma3,
    "mistral": _build_mistral,
    "llama2": _build_llama2,
}
