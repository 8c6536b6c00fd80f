"""The page at `/`, in a real browser."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from actors.errors import make_unavailable_error
from tests.api.fake_server import run_server
from tests.image_samples import draw_quadrants, save_image
from tests.processing.fake_engine import HANG

MARKUP = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\"> &amp; 龜"
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS).new_page()


@pytest.fixture
def page(tab, reasoning_server):
    errors = []

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", record_csp_violation)
    tab.goto(reasoning_server.url)
    expect(tab.get_by_label("Model")).to_have_value("reasoning")
    yield tab
    assert not errors


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_playground_escapes_html_in_reasoning_content_and_tool_calls(page, reasoning_engine):
    arguments = json.dumps({"city": MARKUP}, ensure_ascii=False)
    call = f'<tool_call>\n{{"name": "get_weather", "arguments": {arguments}}}\n</tool_call>'
    reasoning_engine.set_output(f"<think>\n1 {MARKUP}\n</think>\n\n2 {MARKUP}\n{call}")
    reasoning_engine.num_cached_tokens = 16
    reasoning_engine.tokens_per_output = 8
    page.get_by_label("Example tool").click()
    send_message(page, MARKUP)
    expect(page.get_by_label("Message")).to_have_attribute("placeholder", "The result of get_weather")
    assert page.locator("#log p").all_text_contents() == [MARKUP, f"1 {MARKUP}", f"2 {MARKUP}", arguments]
    assert page.locator("summary").all_text_contents() == ["Reasoning", "Call of get_weather"]
    assert page.title() == "Headrace"
    assert not page.locator("#log script, #log img").count()
    statistics_pattern = r"first token \d+ ms\d+ tokens/s\d+ tokensresponse cache missprompt 16/\d+ cached"
    assert re.fullmatch(statistics_pattern, page.locator("footer").text_content())

    reasoning_engine.set_output("Sunny.")
    send_message(page, "@sun")
    expect(page.locator(".content").last).to_have_text("Sunny.")
    assert f"{call}<|im_end|>\n<|im_start|>user\n<tool_response>\n@sun" in reasoning_engine.prompt_text


def test_playground_csp_blocks_html_injection_and_external_resources(page, reasoning_server):
    assert "default-src 'none'" in reasoning_server.http.get("/").headers["content-security-policy"]
    assert page.evaluate("performance.getEntriesByType('resource').map((e) => e.name)") == [
        f"{reasoning_server.url}/v1/models"
    ]
    assert "TrustedHTML" in page.evaluate("try { document.body.innerHTML = '<b>' } catch (error) { error.message }")


def test_playground_stop_aborts_request_and_preserves_text(page, reasoning_engine):
    reasoning_engine.set_output(["So far", HANG])
    for index, stop in enumerate([page.get_by_text("Stop", exact=True).click, lambda: page.keyboard.press("Escape")]):
        send_message(page, "Go")
        expect(page.locator(".content")).to_have_text(["So far"] * (index + 1))
        stop()
        expect(page.get_by_text("stopped")).to_have_count(index + 1)
        assert reasoning_engine.output_stream.closed.wait(60)
        expect(page.get_by_label("Message")).to_be_focused()
    assert "assistant\nSo far<|im_end|>" in reasoning_engine.prompt_text


def test_playground_shows_errors_before_and_during_response(page, reasoning_engine):
    page.get_by_label("JSON schema").fill("{oops")
    send_message(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("The schema field is not valid JSON")
    schema = '{"properties": {"b": {}, "1": {}}}'
    page.get_by_label("JSON schema").fill(schema)
    page.get_by_label("System prompt").fill("word " * 20_000)
    page.get_by_text("Send").click()
    expect(page.get_by_role("alert")).to_contain_text("400: This model's maximum context length")
    page.get_by_label("System prompt").clear()
    reasoning_engine.set_output(['{"b"', make_unavailable_error(MARKUP)])
    page.get_by_text("Send").click()
    expect(page.locator("#log p")).to_have_text(["Hi", '{"b"', f"The response was interrupted: {MARKUP}"])
    assert reasoning_engine.grammar_spec.content_constraint.text == schema
    assert reasoning_engine.prompt_text.count("Hi") == 1


def test_playground_sends_attached_pasted_and_dropped_images(page, vision_server, vision_engine):
    files = [save_image(draw_quadrants().rotate(angle)) for angle in (0, 10, 20, 30)]
    page.goto(vision_server.url)
    attachments = page.get_by_label("Remove image")
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Attach images").click()
    chooser.value.set_files([{"name": "a.png", "mimeType": "image/png", "buffer": data} for data in files[:2]])
    expect(attachments).to_have_count(2)
    attachments.first.click()
    transfer_file = """([eventName, bytes, type]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], "file", { type }));
        const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true };
        message.dispatchEvent(new (eventName === "paste" ? ClipboardEvent : DragEvent)(eventName, options));
    }"""
    page.evaluate(transfer_file, ["paste", list(files[2]), "image/png"])
    expect(attachments).to_have_count(2)
    page.evaluate(transfer_file, ["drop", list(files[3]), "image/png"])
    expect(attachments).to_have_count(3)
    page.evaluate(transfer_file, ["drop", [0], "application/pdf"])
    expect(page.get_by_role("alert")).to_contain_text("not a PNG")
    send_message(page, "")
    expect(page.locator(".content")).to_have_text("ok")
    expect(page.locator("#log img")).to_have_count(3)
    expect(attachments).to_have_count(0)
    assert [image.data for image in vision_engine.request.images] == files[1:]


def test_playground_restores_rejected_image(page):
    page.locator("#files").set_input_files(
        {"name": "a", "mimeType": "image/png", "buffer": save_image(draw_quadrants())}
    )
    expect(page.get_by_label("Remove image")).to_have_count(1)
    send_message(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("text-only model")
    expect(page.get_by_label("Remove image")).to_have_count(1)
    page.get_by_text("New chat").click()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_playground_double_click_acts_once_and_preserves_both_drafts(page, reasoning_engine):
    reasoning_engine.set_output([HANG])
    page.get_by_label("Message").fill("first")
    page.get_by_text("Send").dblclick(delay=50)
    expect(page.locator("#log p")).to_have_text("first")
    page.get_by_label("Message").fill("second")
    page.get_by_text("Stop", exact=True).dblclick(delay=50)
    expect(page.get_by_label("Message")).to_have_value("first\nsecond")
    expect(page.locator("#log article")).to_have_count(0)


def test_playground_example_can_be_undone(page):
    page.get_by_label("JSON schema").fill("{}")
    page.get_by_label("Example schema").click()
    expect(page.get_by_label("JSON schema")).to_have_value(re.compile("is_capital"))
    page.get_by_label("Undo example schema").click()
    expect(page.get_by_label("JSON schema")).to_have_value("{}")


def test_playground_follows_response_when_message_box_grows(page, reasoning_engine):
    reasoning_engine.set_output(["line\n" * 60, HANG])
    reasoning_engine.tokens_per_output = 40
    send_message(page, "Go")
    expect(page.locator(".content")).to_have_text("line\n" * 60)
    page.get_by_label("Message").fill("draft\n" * 8)
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    assert page.evaluate("log.scrollTop > 0 && log.scrollHeight - log.scrollTop - log.clientHeight < 2")


def test_playground_rejects_malformed_number(page, reasoning_engine):
    page.get_by_label("Max tokens").press_sequentially("10-")
    send_message(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("The max tokens field is not a number")
    assert reasoning_engine.request is None


def test_playground_shows_code_and_json_in_monospace(page, reasoning_engine):
    reasoning_engine.set_output("Run:\n```sh\nls -l\n```\nDone.")
    send_message(page, '{\n  "a": 1}')
    expect(page.locator(".content")).to_contain_text("Done.")
    assert page.locator(".content code").text_content() == "```sh\nls -l\n```\n"
    for selector in (".content code", ".user p"):
        expect(page.locator(selector)).to_have_css("font-family", re.compile("monospace"))
    expect(page.locator(".content")).not_to_have_css("font-family", re.compile("monospace"))


def test_playground_retries_model_list(page):
    page.route("**/v1/models", lambda route: route.fulfill(status=503), times=1)
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("503")
    expect(page.get_by_label("Model")).to_have_value("reasoning")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_playground_on_phone_types_line_breaks_and_shows_errors_over_settings(tab, reasoning_server):
    viewport = {"width": 360, "height": 640}
    with tab.context.browser.new_page(viewport=viewport, has_touch=True, is_mobile=True) as page:
        page.goto(reasoning_server.url)
        send_message(page, "one")
        expect(page.get_by_label("Message")).to_have_value("one\n")
        page.get_by_role("button", name="Settings").tap()
        page.get_by_label("API key").fill("é")
        page.get_by_label("API key").blur()
        expect(page.get_by_role("alert")).to_be_visible()
        page.get_by_text("New chat").tap()
        expect(page.get_by_label("Conversation")).to_be_visible()


def test_playground_accepts_api_key_on_mobile_viewport(tab, smollm_directory):
    with run_server({"one": smollm_directory, "two": smollm_directory}, api_keys=["secret"]) as server:
        server.engine_clients["two"].set_output("x" * 300)
        tab.set_viewport_size({"width": 360, "height": 640})
        tab.goto(server.url)
        expect(tab.get_by_role("alert")).to_contain_text("API key")
        tab.get_by_role("button", name="Settings").click()
        tab.get_by_label("API key").fill("secret")
        tab.get_by_role("button", name="Settings").click()
        tab.get_by_label("Model").select_option("two")
        send_message(tab, "Hi")
        expect(tab.locator(".content")).to_have_text("x" * 300)
        assert tab.evaluate("[document.documentElement, log].every((e) => e.scrollWidth <= e.clientWidth)")
