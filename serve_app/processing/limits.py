"""Limits on one request's prompts and sampling parameters, as listed in docs/reference/api.md."""

MAX_N = 128
MAX_CHOICES = 1024  # the number of prompts times `n`
MAX_PROMPT_TOKENS = 2**22  # summed over all choices
MAX_BATCH_TEXT_TOKENS = 2**19  # in a list of texts, excluding the last; tokenizing this many takes almost a second
MAX_PROMPT_LOGPROBS = 2**22  # summed over all choices, including top logprobs
MAX_STOP_STRINGS = 1024
MAX_STOP_STRING_CHARS = 256
MAX_TOKEN_IDS = 4096  # applies to each of `logit_bias`, `stop_token_ids` and `allowed_token_ids`
MAX_TOP_LOGPROBS = 20
# These apply to all images of a request. `actors.multimodal.image_decoding` has the limits on one file.
MAX_TOTAL_IMAGE_BYTES = 48 * 2**20
MAX_TOTAL_IMAGE_PIXELS = 2**30  # a small file can have many pixels, and decoding time depends on those
IMAGE_DOWNLOAD_TIMEOUT_S = 10.0
MAX_IMAGE_REDIRECTS = 5
MAX_IMAGE_URL_CHARS = 16384  # of a remote URL
# Replaces a lower `max_model_len` in the token counting routes, which accept up to twice the resulting limit.
MIN_TOKENIZE_LIMIT = 131_072
MAX_POOLING_INPUTS = 2048  # the texts to embed or classify, or the documents to score
MAX_POOLING_TOKENS = 2**20  # summed over those inputs, after truncation
