"""Loads the parts of a checkpoint that input and output processing need."""

from collections.abc import Iterable

from actors.checkpoint import (
    get_model_directory,
    get_tokenizer_directory,
    read_config_dict,
    read_generation_config,
    read_json,
)
from actors.multimodal.prompt_format import load_image_prompt_format
from actors.pooling_config import ModelTask, read_pooling_config
from actors.settings import ModelSettings
from serve_app.chat.renderer import ChatRenderer
from serve_app.processing.generation_config import GenerationDefaults
from serve_app.processing.pooling.input_encoder import InputEncoder
from serve_app.processing.tokenizer import Tokenizer


class ModelTextConfig:
    """A checkpoint's tokenizer, chat template, image format, sampling defaults and EOS token ids."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        tokenizer_directory = get_tokenizer_directory(settings)
        self.tokenizer = Tokenizer(tokenizer_directory)
        self.image_format = load_image_prompt_format(settings)
        # Older vision checkpoints keep their processor's template in this file, which the tokenizer does not read.
        processor_template = read_json(tokenizer_directory, "chat_template.json").get("chat_template")
        if processor_template and not (tokenizer_directory / "chat_template.jinja").exists():
            self.tokenizer.hf.chat_template = processor_template
        self.renderer = ChatRenderer(self.tokenizer.hf, settings, self.image_format)
        # The output parser needs the special tokens that delimit reasoning and tool calls.
        self.chat_skipped_token_ids = self.tokenizer.special_token_ids - self.renderer.visible_token_ids
        model_directory = get_model_directory(settings, weights=False)
        config = read_config_dict(model_directory, settings.hf_overrides)
        generation_config = read_json(model_directory, "generation_config.json")
        self.defaults = GenerationDefaults.from_config(
            read_generation_config(settings), settings.name, settings.override_generation_config
        )
        sources = (generation_config, config, config.get("text_config") or {})
        eos_values = [source.get("eos_token_id") for source in sources]
        self.eos_token_ids = _merge_token_ids([*eos_values, self.tokenizer.hf.eos_token_id])
        self.task: ModelTask = "generate"
        self.input_encoder = None
        if pooling_config := read_pooling_config(settings):
            self.task = pooling_config.task
            self.input_encoder = InputEncoder(pooling_config, self.tokenizer, self.renderer)
            self.input_encoder.check_template()


def _merge_token_ids(values: Iterable[int | list[int | None] | None]) -> frozenset[int]:
    token_ids: list[int | None] = []
    for value in values:
        token_ids += value if isinstance(value, list) else [value]
    return frozenset(token_id for token_id in token_ids if token_id is not None)
