"""Limits on one HTTP request, as listed in docs/reference/api.md. See also `processing.limits`."""

from serve_app.chat.conversation import MAX_MESSAGES_AND_CALLS
from serve_app.processing.limits import MAX_TOTAL_IMAGE_BYTES

MAX_BODY_BYTES = 8 * 2**20  # excluding the data of images
MAX_BODY_BYTES_WITH_IMAGES = MAX_BODY_BYTES + MAX_TOTAL_IMAGE_BYTES * 4 // 3  # in base64
MAX_BODY_VALUES = 200_000  # decoding a JSON value costs far more time and memory than its size suggests
MAX_NESTING_DEPTH = 128
MAX_MESSAGES = MAX_MESSAGES_AND_CALLS
MAX_TOOLS = 512
MAX_CONTEXT_EDITS = 8  # in Anthropic's `context_management`
MAX_ECHO_BYTES = 16 * 2**20  # what `echo` adds to a response, summed over all choices

CLIENT_IDLE_TIMEOUT_S = 30.0  # a client that blocks a read or a write is disconnected after one to two timeouts
KEEP_ALIVE_INTERVAL_S = 15.0  # a silent stream gets its first SSE comment after one to two intervals
