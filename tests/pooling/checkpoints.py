"""Tiny embedders and classifiers with random weights, saved as sentence-transformers and transformers save them."""

import random
import string

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
VOCABULARY = [
    *SPECIAL_TOKENS,
    *string.ascii_letters,
    *(f"##{letter}" for letter in string.ascii_letters),
    *":.",
    "yes",
    "no",
]
MAX_SEQ_LENGTH = 96
# By layout: the template of one text, and that of a pair.
TEMPLATES = {
    "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
    "roberta": ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"),
    "decoder": ("$A [SEP]", "$A $B [SEP]"),
}
# A head size of 24 fills neither a panel of the CPU kernels nor a power of two.
ENCODER_SIZES = {"hidden_size": 72, "num_attention_heads": 3, "intermediate_size": 100, "num_hidden_layers": 2}
DECODER_SIZES = ENCODER_SIZES | {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
CONFIG_FIELDS = {
    "bert": ENCODER_SIZES,
    "roberta": ENCODER_SIZES | {"type_vocab_size": 1},
    "xlm-roberta": ENCODER_SIZES | {"type_vocab_size": 1},
    "mpnet": ENCODER_SIZES,
    "electra": ENCODER_SIZES,
    "modernbert": ENCODER_SIZES | {"local_attention": 16},
    "convbert": ENCODER_SIZES | {"num_attention_heads": 4, "embedding_size": 72},
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4},
    "qwen3": DECODER_SIZES,
    "llama": DECODER_SIZES,
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 2},
}


def make_texts(word_counts, seed=0):
    generator = random.Random(seed)

    def make_word():
        return "".join(generator.choices(string.ascii_letters, k=generator.randint(1, 3)))

    return [" ".join(make_word() for _ in range(word_count)) for word_count in word_counts]


def save_tokenizer(directory, model_type, chat_template=None):
    layout = {"bert": "bert", "electra": "bert", "convbert": "bert"}.get(model_type, "roberta")
    if model_type in ("qwen3", "llama", "gpt2"):
        layout = "decoder"
    backend = Tokenizer(models.WordPiece({token: index for index, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    special_tokens = [(token, index) for index, token in enumerate(SPECIAL_TOKENS)]
    backend.post_processor = processors.TemplateProcessing(*TEMPLATES[layout], special_tokens=special_tokens)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        cls_token="[CLS]",
        pad_token="[PAD]",
        sep_token="[SEP]",
        unk_token="[UNK]",
        model_max_length=MAX_SEQ_LENGTH,
        model_input_names=["input_ids", "attention_mask", *(["token_type_ids"] if layout == "bert" else [])],
        chat_template=chat_template,
    ).save_pretrained(directory)


def save_model(directory, model_type, auto_class=transformers.AutoModel, chat_template=None, **config_fields):
    token_fields = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
    fields = CONFIG_FIELDS[model_type] | token_fields | config_fields
    if model_type != "t5":
        fields["max_position_embeddings"] = 130
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(VOCABULARY), **fields)
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    with torch.no_grad():  # the initial biases and norm weights are constant, which would hide errors
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    save_tokenizer(directory, model_type, chat_template)
    return directory


def save_embedder(directory, model_type, modules, do_lower_case=False, **options):
    """`modules` follow the transformer, and `options` go to `SentenceTransformer`."""
    auto_class = transformers.AutoModelForTextEncoding if model_type == "t5" else transformers.AutoModel
    base_directory = save_model(directory / "base", model_type, auto_class)
    transformer = Transformer(str(base_directory), do_lower_case=do_lower_case)
    model = SentenceTransformer(modules=[transformer, *modules], device="cpu", **options)
    model.save(str(directory), create_model_card=False)
    return directory


def save_classifier(directory, model_type, num_labels=1, **config_fields):
    auto_class = transformers.AutoModelForSequenceClassification
    return save_model(directory, model_type, auto_class, num_labels=num_labels, **config_fields)
