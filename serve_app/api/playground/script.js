// Text is inserted only through `append` and `textContent`. The content security policy blocks APIs that parse HTML.
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const EXAMPLES = {
  schema: `{"type": "object", "properties": {
  "city": {"type": "string"},
  "country": {"type": "string"},
  "is_capital": {"type": "boolean"}},
 "required": ["city", "country",
  "is_capital"],
 "additionalProperties": false}`,
  tools: `[{"type": "function", "function": {
  "name": "get_weather",
  "parameters": {"properties": {
    "city": {"type": "string"}},
   "required": ["city"]}}}]`,
};
const MIN_DECODE_TIME_MS = 50;
const AUTOSCROLL_MARGIN_PX = 40;
const MODEL_LIST_RETRY_DELAY_MS = 2000;
const CODE_FENCE_PATTERN = /^\s*```[^`]*$/;
const JSON_START_PATTERN = /^\s*(\{\s*"|\[\s*["{[])/;

let messages = [];
let abortController = null; // null unless a request is in flight
let modelListRetryTimer;
let modelListError = "";

class ApiKeyError extends Error {}

function appendElement(parent, tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return parent.appendChild(element);
}

/** Append a collapsible section, and return the element for its text. */
function appendSection(parent, className, title) {
  const details = appendElement(parent, "details", className);
  details.open = true;
  appendElement(details, "summary", "", title);
  return appendElement(details, "p", "");
}

/** Return a function that appends text to `paragraph`, with fenced code blocks in `code` elements. */
function createTextWriter(paragraph) {
  let container = paragraph;
  let line = container.appendChild(new Text());
  return (text) => {
    for (const fragment of text.split(/(?<=\n)/)) {
      line.appendData(fragment);
      if (!fragment.endsWith("\n")) continue;
      if (CODE_FENCE_PATTERN.test(line.data)) {
        container = container === paragraph ? appendElement(paragraph, "code", "", line) : paragraph;
      }
      line = container.appendChild(new Text());
    }
    if (JSON_START_PATTERN.test(paragraph.firstChild.textContent + (paragraph.childNodes[1]?.textContent ?? ""))) {
      paragraph.classList.add("code");
    }
  };
}

function createImage(url) {
  return Object.assign(new Image(), { src: url, alt: "Attached image" });
}

function createAttachment(url) {
  const button = Object.assign(document.createElement("button"), { ariaLabel: "Remove image", title: "Remove" });
  button.append(createImage(url), "×");
  button.onclick = () => button.remove();
  return button;
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function attachImages(files) {
  for (const file of [...files]) {
    try {
      if (!ui.files.accept.split(",").includes(file.type)) throw new Error("It is not a PNG, JPEG, WebP or GIF file.");
      ui.attachments.append(createAttachment(await readDataUrl(file)));
    } catch (error) {
      ui.notice.textContent = `Cannot attach ${file.name}. ${error.message}`;
    }
  }
}

async function fetchApi(path, options) {
  const apiKey = ui.key.value.trim();
  if (/[^ -~]/.test(apiKey)) throw new ApiKeyError("The API key contains a character that is not printable ASCII.");
  const headers = {
    "content-type": "application/json",
    "x-headrace-playground": "1", // proves that the request is same-origin, even if a proxy rewrites Host
  };
  if (apiKey) headers.authorization = `Bearer ${apiKey}`;
  const response = await fetch(location.pathname.replace(/\/?$/, "/v1/") + path, { headers, ...options });
  if (response.ok) return response;
  if (response.status === 401) throw new ApiKeyError("401: Enter a valid API key in the settings.");
  const body = await response.json().catch(() => null); // an error from a proxy is not JSON
  throw new Error(`${response.status}: ${body?.error?.message ?? response.statusText}`);
}

function formatError(error) {
  return error instanceof TypeError ? `The connection failed (${error.message}).` : error.message;
}

async function loadModels() {
  clearTimeout(modelListRetryTimer);
  try {
    const response = await fetchApi("models");
    const models = (await response.json()).data.filter(({ task }) => !task); // embedders and rerankers have one
    ui.model.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === ui.model.value)));
    if (ui.notice.textContent === modelListError) ui.notice.textContent = "";
  } catch (error) {
    if (["", modelListError].includes(ui.notice.textContent)) ui.notice.textContent = formatError(error);
    modelListError = formatError(error);
    if (!(error instanceof ApiKeyError)) modelListRetryTimer = setTimeout(loadModels, MODEL_LIST_RETRY_DELAY_MS);
  }
}

function parseJsonField(textarea, fieldName) {
  try {
    return textarea.value.trim() ? JSON.parse(textarea.value) : null;
  } catch (error) {
    throw new Error(`The ${fieldName} field is not valid JSON: ${error.message}`);
  }
}

function parseNumberField(input, fieldName) {
  if (input.validity.badInput) throw new Error(`The ${fieldName} field is not a number.`);
  return input.value ? input.valueAsNumber : null;
}

function buildRequestBody() {
  const tools = [parseJsonField(ui.tools, "tools") ?? []].flat();
  const hasSchema = parseJsonField(ui.schema, "schema") !== null;
  return JSON.stringify({
    model: ui.model.value,
    messages: ui.system.value ? [{ role: "system", content: ui.system.value }, ...messages] : messages,
    temperature: parseNumberField(ui.temperature, "temperature"),
    max_completion_tokens: parseNumberField(ui.limit, "max tokens"),
    reasoning_effort: ui.effort.value || null,
    guided_json: hasSchema ? ui.schema.value : null, // sent as a string, which preserves key order
    tools,
    tool_choice: tools.length ? ui.choice.value : null,
    stream: true,
    stream_options: { continuous_usage_stats: true }, // so that an aborted response has statistics too
  });
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection closed before the response was complete.");
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: ")) continue;
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(`The response was interrupted: ${chunk.error.message}`);
      yield chunk;
    }
  }
}

/** Append `delta` to `message` and to `article`. `sections` caches the elements and text writers of `article`. */
function applyDelta(delta, message, article, sections) {
  if (delta.reasoning) {
    sections.writeReasoning ??= createTextWriter(appendSection(article, "reasoning", "Reasoning"));
    sections.writeReasoning(delta.reasoning);
    message.reasoning += delta.reasoning;
  }
  if (delta.content) {
    sections.writeContent ??= createTextWriter(appendElement(article, "p", "content"));
    sections.writeContent(delta.content);
    message.content += delta.content;
  }
  for (const { index, id, function: { name, arguments: text } } of delta.tool_calls ?? []) {
    sections[index] ??= appendSection(article, "call", `Call of ${name}`);
    sections[index].append(text);
    message.tool_calls[index] ??= { id, type: "function", function: { name, arguments: "" } };
    message.tool_calls[index].function.arguments += text;
  }
}

/** Stream the next assistant message into `message` and `article`. */
async function streamResponse(message, article, signal) {
  const start = { time: performance.now(), tokenCount: 0 };
  const response = await fetchApi("chat/completions", { method: "POST", body: buildRequestBody(), signal });
  const cacheStatus = response.headers.get("x-cache");
  const sections = {};
  const footer = appendElement(article, "footer", "");
  let firstToken;
  for await (const { choices, usage } of readChunks(response)) {
    const [{ delta, finish_reason: finishReason }] = choices;
    applyDelta(delta, message, article, sections);
    const latest = { time: performance.now(), tokenCount: usage.completion_tokens };
    firstToken ??= latest; // the server sends no chunk before the first token
    // A response that arrives all at once has no measurable decode rate, so it is timed from the request's start.
    const isBurst = cacheStatus === "hit" || latest.time - firstToken.time < MIN_DECODE_TIME_MS;
    const baseline = isBurst ? start : firstToken;
    const tokensPerSecond = (1000 * (latest.tokenCount - baseline.tokenCount)) / Math.max(latest.time - baseline.time, 1);
    const statistics = [
      `first token ${Math.round(firstToken.time - start.time)} ms`,
      `${Math.round(tokensPerSecond)} tokens/s`,
      `${latest.tokenCount} tokens`,
      `response cache ${cacheStatus}`,
      `prompt ${usage.prompt_tokens_details.cached_tokens}/${usage.prompt_tokens} cached`,
    ];
    if (finishReason === "length") statistics.push("truncated at the token limit");
    footer.replaceChildren();
    for (const text of statistics) appendElement(footer, "span", "", text);
    if (footer.nextSibling) article.append(footer);
  }
}

/** Return the first tool call of the last assistant message that has no result yet. */
function findPendingToolCall() {
  const assistantIndex = messages.findLastIndex(({ role }) => role === "assistant");
  const resultCount = messages.length - 1 - assistantIndex;
  return messages[assistantIndex]?.tool_calls[resultCount];
}

function updateControls() {
  const toolCall = findPendingToolCall();
  ui.message.placeholder = toolCall ? `The result of ${toolCall.function.name}` : "Message";
  if (document.activeElement.closest("form, #clear")) ui.message.focus(); // the focused button may be hidden below
  ui.send.hidden = Boolean(abortController);
  ui.stop.hidden = !abortController;
}

async function sendMessage() {
  const history = messages; // "New chat" replaces `messages` while a request is in flight
  const text = ui.message.value;
  const imageUrls = [...ui.attachments.querySelectorAll("img")].map((image) => image.src);
  if (!text && !imageUrls.length) return;
  const imageParts = imageUrls.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = imageParts.length ? [...imageParts, { type: "text", text }] : text;
  const toolCall = findPendingToolCall();
  history.push(toolCall ? { role: "tool", tool_call_id: toolCall.id, content } : { role: "user", content });
  const inputArticle = appendElement(ui.log, "article", toolCall ? "tool" : "user");
  if (toolCall) appendElement(inputArticle, "b", "", `Result of ${toolCall.function.name}`);
  if (imageUrls.length) appendElement(inputArticle, "div", "images", ...imageUrls.map(createImage));
  if (text) createTextWriter(appendElement(inputArticle, "p", ""))(text);
  ui.attachments.replaceChildren();
  ui.message.value = "";
  ui.notice.textContent = "";
  inputArticle.scrollIntoView();
  if (findPendingToolCall()) {
    updateControls();
    return;
  }

  const assistantMessage = { role: "assistant", content: "", reasoning: "", tool_calls: [] };
  const outputArticle = appendElement(ui.log, "article", "assistant");
  outputArticle.ariaBusy = "true";
  abortController = new AbortController();
  const { signal } = abortController;
  updateControls();
  try {
    await streamResponse(assistantMessage, outputArticle, signal);
    history.push(assistantMessage);
  } catch (error) {
    if (outputArticle.querySelector("p")) {
      history.push({ ...assistantMessage, tool_calls: [] }); // a tool call may be incomplete
      if (signal.aborted) appendElement(outputArticle.querySelector("footer"), "span", "", "stopped");
      else appendElement(outputArticle, "p", "error", formatError(error)).role = "alert";
    } else if (history === messages) {
      // There is no output, so restore the input for a retry, before any draft that was typed since.
      history.pop();
      inputArticle.remove();
      outputArticle.remove();
      ui.message.value = [text, ui.message.value].filter(Boolean).join("\n");
      ui.attachments.prepend(...imageUrls.map(createAttachment));
      ui.notice.textContent = signal.aborted ? "" : formatError(error);
    }
  }
  outputArticle.ariaBusy = "false";
  abortController = null;
  updateControls();
}

/** Insert the button's example. If that replaces the user's text, the next click restores it. */
function bindExampleButton(button) {
  const textarea = ui[button.dataset.fill];
  const example = EXAMPLES[button.dataset.fill];
  let replacedText = "";
  function setReplacedText(text) {
    replacedText = text;
    button.textContent = text ? "Undo" : "Example";
    button.ariaLabel = `${text ? "Undo example" : "Example"} ${button.dataset.noun}`;
  }
  button.onclick = () => {
    const previousText = textarea.value;
    textarea.value = replacedText || example;
    setReplacedText(replacedText || previousText === example ? "" : previousText);
  };
  textarea.oninput = () => setReplacedText("");
}

// Keep the end of the log in view, as its content or its size changes, unless the user has scrolled up.
let previousScrollHeight = 0;
let previousClientHeight = 0;
function followLog() {
  const viewEnd = ui.log.scrollTop + Math.max(ui.log.clientHeight, previousClientHeight);
  if (viewEnd > previousScrollHeight - AUTOSCROLL_MARGIN_PX) ui.log.scrollTop = ui.log.scrollHeight;
  previousScrollHeight = ui.log.scrollHeight;
  previousClientHeight = ui.log.clientHeight;
}
new MutationObserver(followLog).observe(ui.log, { characterData: true, childList: true, subtree: true });
new ResizeObserver(followLog).observe(ui.log);
ui.log.addEventListener("load", followLog, { capture: true }); // an image's width can change the line wrapping

ui.composer.onsubmit = (event) => {
  event.preventDefault();
  if (!abortController) sendMessage();
};
ui.message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (matchMedia("(pointer: coarse)").matches) return; // an on-screen keyboard has no Shift+Enter
  event.preventDefault();
  ui.composer.requestSubmit();
};
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = () => {
  attachImages(ui.files.files);
  ui.files.value = ""; // so that selecting the same file again is a change
};
document.onpaste = (event) => {
  attachImages(event.clipboardData.files);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault(); // the browser would navigate to the file
  attachImages(event.dataTransfer.files);
};
document.onkeydown = (event) => {
  if (event.key === "Escape") abortController?.abort();
};
// Send and Stop replace each other, so the second click of a double click would hit the other button.
ui.send.onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};
ui.stop.onclick = (event) => {
  if (event.detail <= 1) abortController?.abort();
};
ui.clear.onclick = () => {
  abortController?.abort();
  messages = [];
  ui.log.replaceChildren();
  ui.notice.textContent = "";
  ui.toggle.ariaExpanded = "false";
  updateControls();
};
ui.toggle.onclick = () => {
  ui.toggle.ariaExpanded = String(ui.toggle.ariaExpanded !== "true");
};
ui.key.onchange = loadModels;
document.querySelectorAll("[data-fill]").forEach(bindExampleButton);
updateControls();
loadModels();
