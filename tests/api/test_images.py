"""Images in the three APIs, with SmolLM2's vocabulary and SmolVLM's template and image format."""

import base64
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from PIL import Image

from serve_app.api import limits as api_limits
from serve_app.processing import limits
from tests.api.fake_server import assert_error_response, run_server
from tests.image_samples import draw_quadrants, save_image, to_data_url

PNG = save_image(draw_quadrants())
JPEG = save_image(draw_quadrants().rotate(90, expand=True), "JPEG")
CHAT_ROUTES = ["/v1/chat/completions", "/tokenize"]


def make_image_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def make_messages(*parts, role="user"):
    return [{"role": role, "content": list(parts)}]


def post_image(server, url, **fields):
    return server.post_chat(messages=make_messages(make_image_part(url, **fields)))


def make_image_block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def get_prompt(engine):
    sequence = engine.request.sequences[0]
    return sequence.prompt_token_ids, sequence.image_placeholders, engine.request.images


def test_three_apis_build_same_prompt_from_images(vision_server, vision_engine):
    urls = [to_data_url(PNG), to_data_url(JPEG)]
    parts = [make_image_part(urls[0]), {"type": "text", "text": "or"}, *map(make_image_part, reversed(urls))]
    completion = vision_server.openai.chat.completions.create(model="vision", messages=make_messages(*parts), n=2)
    expected = get_prompt(vision_engine)
    token_ids, placeholders, images = expected
    assert [(image.data, image.width, image.height) for image in images] == [(PNG, 64, 48), (JPEG, 48, 64)]
    assert [placeholder.image_index for placeholder in placeholders] == [0, 1, 0]
    assert vision_engine.request.sequences[1].image_placeholders == placeholders
    assert vision_engine.prompt_text.startswith("<|im_start|>User:<fake_token_around_image><row_1_col_1><image>")
    assert "<fake_token_around_image>or<fake_token_around_image>" in vision_engine.prompt_text
    assert completion.usage.prompt_tokens == len(token_ids)
    assert vision_server.post("/tokenize", messages=make_messages(*parts)).json()["tokens"] == token_ids

    parts = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in (*urls, urls[0])]
    parts.insert(1, {"type": "input_text", "text": "or"})
    vision_server.openai.responses.create(model="vision", input=make_messages(*parts))
    assert get_prompt(vision_engine) == expected

    # Consecutive user messages are one turn.
    messages = make_messages(make_image_block(PNG), {"type": "text", "text": "or"})
    messages += make_messages(make_image_block(JPEG), {"type": "image", "source": {"type": "url", "url": urls[0]}})
    vision_server.anthropic.messages.create(model="vision", messages=messages, max_tokens=5)
    assert get_prompt(vision_engine) == expected
    assert vision_server.anthropic.messages.count_tokens(model="vision", messages=messages).input_tokens == len(
        token_ids
    )


def test_three_apis_build_same_prompt_from_image_in_tool_result(vision_server, vision_engine):
    user = {"role": "user", "content": "Look."}
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": ["Here:", make_image_part(to_data_url(PNG))]}
    vision_server.post_chat(messages=[user, {"role": "assistant", "tool_calls": [call]}, result]).raise_for_status()
    expected = get_prompt(vision_engine)
    assert "<tool_response>\nHere:<fake_token_around_image>" in vision_engine.prompt_text

    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": to_data_url(PNG)}]
    result = {"type": "function_call_output", "call_id": "1", "output": output}
    vision_server.openai.responses.create(model="vision", input=[user, call, result])
    assert get_prompt(vision_engine) == expected

    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    content = [{"type": "text", "text": "Here:"}, make_image_block(PNG)]
    result = {"type": "tool_result", "tool_use_id": "1", "content": content}
    messages = [user, *make_messages(call, role="assistant"), *make_messages(result)]
    vision_server.anthropic.messages.create(model="vision", messages=messages, max_tokens=5)
    assert get_prompt(vision_engine) == expected


def test_image_digest_depends_on_pixels_and_detail(vision_server, vision_engine):
    changed_image = draw_quadrants()
    changed_image.putpixel((0, 0), (254, 0, 0))
    digests = []
    token_counts = []
    for data, detail in [(PNG, "auto"), (PNG, "high"), (save_image(changed_image), "high"), (PNG, "low")]:
        token_counts.append(
            post_image(vision_server, to_data_url(data), detail=detail).json()["usage"]["prompt_tokens"]
        )
        digests.append(vision_engine.request.images[0].digest)
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3
    assert token_counts[0] == token_counts[1] == token_counts[2] > token_counts[3]

    part = {"type": "input_image", "image_url": to_data_url(PNG), "detail": "low"}
    vision_server.openai.responses.create(model="vision", input=make_messages(part))
    assert vision_engine.request.images[0].digest == digests[3]


@pytest.mark.parametrize("text", ["<image>", "<image", "<fake_token_around_image><global-img><image><image>"])
def test_text_that_spells_image_placeholder_stays_text(vision_server, vision_engine, text):
    image_token_id = vision_engine.tokenizer.token_to_id("<image>")
    vision_server.post_chat(messages=make_messages(text)).raise_for_status()
    assert image_token_id not in get_prompt(vision_engine)[0]
    parts = [text, make_image_part(to_data_url(PNG), detail="low"), text]
    vision_server.post_chat(messages=make_messages(*parts)).raise_for_status()
    token_ids, [placeholder], _ = get_prompt(vision_engine)
    assert token_ids.count(image_token_id) == placeholder.end - placeholder.start == 4
    assert vision_engine.prompt_text.startswith(f"<|im_start|>User: {text}<fake_token_around_image>")


def test_unescaped_placeholder_beside_image_is_rejected(vision_server):
    messages = make_messages("<image>", make_image_part(to_data_url(PNG)))
    response = vision_server.post_chat(messages=messages, sanitize_control_tokens=False)
    assert "has 2 <image> tokens" in assert_error_response(response)["message"]


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64," + base64.encodebytes(JPEG).decode().replace("\n", "\r\n"),
        "data:;base64," + base64.urlsafe_b64encode(JPEG).decode().rstrip("="),
        " DATA:application/octet-stream;charset=utf-8;BASE64, " + base64.b64encode(JPEG).decode() + "\n",
    ],
    ids=["line breaks", "URL-safe", "uppercase"],
)
def test_data_url_variants_decode_to_same_file(vision_server, vision_engine, url, monkeypatch):
    monkeypatch.setattr("serve_app.processing.images._BASE64_CHUNK_CHARS", 101)
    vision_server.post_chat(messages=make_messages({"type": "image_url", "image_url": url})).raise_for_status()
    assert vision_engine.request.images[0].data == JPEG


@pytest.mark.parametrize("path", CHAT_ROUTES)
@pytest.mark.parametrize(
    ("messages", "expected_text"),
    [
        (make_messages(make_image_part(to_data_url(PNG[:-20]))), "damaged"),
        (make_messages(make_image_part("data:image/png;base64,")), "not a PNG"),
        (make_messages(make_image_part("data:image/png;base64,b'iVBORw0K'")), "not valid base64"),
        (make_messages(make_image_part(base64.b64encode(PNG).decode())), "must start with `data:"),
        (make_messages(make_image_part(to_data_url(PNG), detail="huge")), "detail"),
        (make_messages({"type": "image_url", "image_url": {}}), "image_url.url"),
        (make_messages({"type": "image", "source": {"type": "file", "file_id": "1"}}), "source.type"),
        (make_messages({"type": "input_image", "file_id": "1"}), "`file_id` is not supported"),
        (make_messages(make_image_part(to_data_url(PNG)), role="assistant"), "assistant message"),
        (make_messages(*[make_image_part(to_data_url(PNG))] * 5), "`limit_mm_per_prompt` allows at most 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_is_rejected_with_cause(vision_server, vision_engine, path, messages, expected_text):
    error = assert_error_response(vision_server.post(path, messages=messages))
    assert expected_text in error["message"]
    assert error["param"].startswith("messages[0].content")
    assert vision_engine.request is None


def test_local_path_is_rejected(vision_server, tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(PNG)
    for url in (str(path), path.as_uri()):
        assert "must start with `data:" in assert_error_response(post_image(vision_server, url))["message"]


@pytest.mark.parametrize(
    ("limit_name", "limit"), [("MAX_TOTAL_IMAGE_BYTES", len(PNG)), ("MAX_TOTAL_IMAGE_PIXELS", 64 * 48)]
)
def test_total_image_limits_apply_to_request(vision_server, monkeypatch, limit_name, limit):
    monkeypatch.setattr(limits, limit_name, limit)
    part = make_image_part(to_data_url(PNG))
    assert vision_server.post_chat(messages=make_messages(part)).status_code == 200
    assert "in total" in assert_error_response(vision_server.post_chat(messages=make_messages(part, part)))["message"]


def test_parser_read_limit_applies_to_request(vision_server, monkeypatch):
    monkeypatch.setattr("actors.multimodal.image_decoding.MAX_PARSER_READS", 30)
    part = make_image_part(to_data_url(PNG))
    assert vision_server.post_chat(messages=make_messages(part)).status_code == 200
    response = vision_server.post_chat(messages=make_messages(*[part] * 4))
    assert "too many chunks" in assert_error_response(response)["message"]


def test_body_limit_excludes_images(vision_server, vision_engine):
    data = save_image(Image.new("RGB", (2000, 1500)), compress_level=0)
    assert len(data) > api_limits.MAX_BODY_BYTES
    assert post_image(vision_server, to_data_url(data)).status_code == 200
    assert vision_engine.request.images[0].data == data
    for character in " a":
        response = vision_server.post_chat(messages=make_messages(character * api_limits.MAX_BODY_BYTES))
        assert "without its images" in assert_error_response(response, 413)["message"]


@pytest.fixture
def fallback_server(vision_directory):
    """A vision checkpoint on transformers' model code, which runs only its text model."""
    with run_server({"small": vision_directory}, model_settings={"model_impl": "transformers"}) as server:
        yield server


@pytest.mark.parametrize("server_fixture", ["server", "fallback_server"])
def test_text_model_rejects_image_in_every_api(request, server_fixture, image_host):
    server = request.getfixturevalue(server_fixture)
    requests = {
        "/v1/chat/completions": {"messages": make_messages(make_image_part(f"{image_host.url}/png"))},
        "/tokenize": {"messages": make_messages(make_image_part(to_data_url(PNG)))},
        "/v1/responses": {"input": make_messages({"type": "input_image", "image_url": to_data_url(PNG)})},
        "/v1/messages": {"messages": make_messages(make_image_block(PNG)), "max_tokens": 1},
        "/v1/messages/count_tokens": {"messages": make_messages(make_image_block(PNG))},
    }
    for path, fields in requests.items():
        response = server.post(path, **fields)
        assert response.status_code == 400
        assert "small is served as a text-only model" in response.json()["error"]["message"]
    assert image_host.requested_paths == []


class ImageRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        with suppress(ConnectionError):
            match self.path.split("/", 2)[1:]:
                case ["png"]:
                    self.send_head(200, {"content-length": len(PNG)})
                    self.wfile.write(PNG)
                case ["redirect", location]:
                    self.send_head(302, {"location": unquote(location)})
                case ["loop"]:
                    self.send_head(302, {"location": "/loop"})
                case ["declared-large"]:
                    self.send_head(200, {"content-length": 2**40})
                case ["endless"]:
                    self.send_head(200)
                    while True:
                        self.wfile.write(bytes(2**20))
                case ["slow"]:
                    self.send_head(200)
                    while not self.server.stopped.wait(0.05):
                        self.wfile.write(b"x")
                case ["not-http"]:
                    self.wfile.write(b"@private\r\n\r\n")
                case _:
                    self.send_head(404)

    def send_head(self, status, headers=None):
        self.send_response_only(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()


@contextmanager
def run_image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), ImageRequestHandler) as host:
        host.address = f"127.0.0.1:{host.server_port}"
        host.url = f"http://{host.address}"
        host.requested_paths = []
        host.stopped = threading.Event()
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.stopped.set()
        host.shutdown()


@pytest.fixture
def image_host():
    """A host that is not in `allowed_media_domains`."""
    with run_image_host() as host:
        yield host


@pytest.fixture(scope="module")
def allowed_host():
    with run_image_host() as host:
        yield host


@pytest.fixture(scope="module")
def downloading_server(vision_directory, allowed_host):
    with run_server(
        {"vision": vision_directory}, model_settings={"allowed_media_domains": allowed_host.address}
    ) as server:
        yield server


def test_image_url_is_not_downloaded_by_default(vision_server, image_host):
    assert (
        "`allowed_media_domains`"
        in assert_error_response(post_image(vision_server, f"{image_host.url}/png"))["message"]
    )
    assert image_host.requested_paths == []


def test_image_url_is_downloaded_once_from_allowed_host(downloading_server, allowed_host):
    engine = downloading_server.engine_clients["vision"]
    downloading_server.post_chat(messages=make_messages(*[make_image_part(to_data_url(PNG))] * 2)).raise_for_status()
    expected = get_prompt(engine)
    allowed_host.requested_paths.clear()
    messages = make_messages(*[make_image_part(f"{allowed_host.url}/redirect/{allowed_host.url}/png")] * 2)
    downloading_server.post_chat(messages=messages).raise_for_status()
    assert get_prompt(engine) == expected
    assert allowed_host.requested_paths.count("/png") == 1
    assert downloading_server.post("/tokenize", messages=messages).json()["tokens"] == expected[0]


def test_image_download_never_contacts_other_host(downloading_server, allowed_host, image_host):
    urls = [
        f"{image_host.url}/png",
        f"{allowed_host.url}/redirect/{image_host.url}/png",
        f"http://{allowed_host.address}@{image_host.address}/png",
        f"http://{image_host.address}#@{allowed_host.address}/png",
    ]
    for url in urls:
        assert "`allowed_media_domains`" in assert_error_response(post_image(downloading_server, url))["message"]
    assert image_host.requested_paths == []


def test_image_download_rejects_redirect_to_local_path(downloading_server, allowed_host, tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(PNG)
    response = post_image(downloading_server, f"{allowed_host.url}/redirect/{path.as_uri()}")
    assert "not a valid HTTP or HTTPS URL" in assert_error_response(response)["message"]


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("missing", "status 404"),
        ("loop", "more than 5 redirects"),
        ("declared-large", "48 MiB"),
        ("endless", "48 MiB"),
        ("not-http", "did not send a complete HTTP response"),
        ("x" * limits.MAX_IMAGE_URL_CHARS, "URL is longer"),
    ],
    ids=lambda value: value[:20],
)
def test_image_download_failure_names_cause(downloading_server, allowed_host, path, expected_text):
    assert (
        expected_text in assert_error_response(post_image(downloading_server, f"{allowed_host.url}/{path}"))["message"]
    )


def test_image_download_timeout_covers_slow_body(downloading_server, allowed_host, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_DOWNLOAD_TIMEOUT_S", 0.3)
    assert "timed out" in assert_error_response(post_image(downloading_server, f"{allowed_host.url}/slow"))["message"]
