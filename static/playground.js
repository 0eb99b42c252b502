// The playground's conversation. It lives only in this page, and a model's output is only ever text.
(() => {
  const [form, log, prompt, send, stop, clear] = ["playground", "conversation", "prompt", "send", "stop", "clear"].map(
    (id) => document.getElementById(id),
  );
  const modelsOfKey = JSON.parse(document.getElementById("models-of-keys").textContent);
  // A reader who is this close to the end, in pixels, is following the answer.
  const NEAR_END = 40;
  const CUT_OFF = "The connection to the gateway was lost. Check your network, then send it again.";
  let messages = [];
  let running;
  // The turn that says why the last message got no answer.
  let unanswered;

  class Refusal extends Error {
    constructor({ message, code }) {
      super(message);
      this.code = code;
    }
  }

  function add(parent, tag, className, text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  function keepingPlace(change) {
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END;
    change();
    if (isFollowing) log.scrollTop = log.scrollHeight;
  }

  function offerKeysForModel() {
    const { key, model } = form.elements;
    for (const option of key.options) option.disabled = !modelsOfKey[option.value].includes(model.value);
    if (key.selectedOptions[0].disabled) key.value = [...key.options].find((option) => !option.disabled).value;
  }

  async function* events(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let piece; !(piece = await reader.read()).done; ) {
      const lines = (unfinished + piece.value).split("\n");
      unfinished = lines.pop();
      for (const line of lines) {
        if (line === "data: [DONE]") return;
        if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
      }
    }
    throw new Error("The stream ended early.");
  }

  async function call() {
    const { key, model, max_tokens, csrf_token } = Object.fromEntries(new FormData(form));
    const options = { stream: true, stream_options: { include_usage: true }, max_tokens: Number(max_tokens) };
    const response = await fetch(`${form.dataset.base}/${encodeURIComponent(key)}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-CSRF-Token": csrf_token },
      body: JSON.stringify({ model, messages, ...options }),
      signal: running.signal,
    });
    if (response.redirected) throw new Refusal({ message: "Your session has ended. Reload the page to sign in." });
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    throw new Refusal(refusal?.error ?? { message: `The console answered ${response.status}. Reload the page.` });
  }

  async function answer(turn) {
    const [thought, text] = [add(turn, "p", "thought"), add(turn, "p", "text")];
    const about = add(turn, "p", "about small");
    const [state, counts] = [add(about, "span", "state muted"), add(about, "span", "muted")];
    const asked = form.elements.model.value;
    let fallback;
    const began = Date.now();
    let requestId;

    function link(textContent, href) {
      Object.assign(add(about, "a", ""), { textContent, href, target: "_blank" });
    }

    function show(event) {
      if (event.request_id) {
        const seconds = Math.floor((Date.now() - began) / 1000);
        state.textContent = `Waiting for ${event.is_queued ? "a slot" : "the model"}${seconds ? `, ${seconds} s` : ""}`;
      }
      if (event.model && event.model !== asked) {
        fallback ??= turn.insertBefore(add(turn, "p", "muted small", `${asked} is down, so ${event.model} answers.`), thought);
      }
      if (event.choices?.length) {
        const [{ delta = {}, finish_reason }] = event.choices;
        thought.textContent += delta.reasoning ?? delta.reasoning_content ?? "";
        text.textContent += delta.content ?? "";
        state.textContent = finish_reason === "length" ? "Cut short at the longest answer, or the model's limit" : "";
      }
      if (event.usage) counts.textContent = `Tokens: ${event.usage.prompt_tokens} in, ${event.usage.completion_tokens} out`;
    }

    function showFailure(error) {
      state.textContent = error.name === "AbortError" ? "Stopped" : "";
      if (error.name === "AbortError") return;
      turn.insertBefore(add(turn, "p", "notice bad", error instanceof Refusal ? error.message : CUT_OFF), about);
      if (error.code === "insufficient_quota" && form.dataset.ask) link("Ask for more", form.dataset.ask);
    }

    try {
      for await (const event of events(await call())) {
        if (event.error) throw new Refusal(event.error);
        requestId ??= event.request_id;
        keepingPlace(() => show(event));
      }
    } catch (error) {
      keepingPlace(() => showFailure(error));
    }
    if (requestId) keepingPlace(() => link("Details", `${form.dataset.requests}/${requestId}`));
    return text.textContent;
  }

  function setRunning(controller) {
    running = controller;
    [send.hidden, stop.hidden, clear.disabled] = [Boolean(running), !running, Boolean(running)];
    log.ariaBusy = Boolean(running);
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    unanswered?.remove();
    const content = prompt.value;
    const [asked, answered] = [add(log, "div", "turn user"), add(log, "div", "turn assistant")];
    messages.push({ role: "user", content });
    add(asked, "p", "text", content);
    log.scrollTop = log.scrollHeight;
    prompt.value = "";
    setRunning(new AbortController());
    const reply = await answer(answered);
    if (reply) {
      messages.push({ role: "assistant", content: reply });
    } else {
      // Chat templates want the turns to alternate, so an unanswered message goes back to be sent again.
      messages.pop();
      asked.remove();
      prompt.value = [content, prompt.value].filter(Boolean).join("\n");
      unanswered = answered;
    }
    setRunning(undefined);
    prompt.focus();
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  // Send and Stop take each other's place, so the second click of a double click would undo the first.
  send.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  stop.addEventListener("click", (event) => event.detail > 1 || running?.abort());
  clear.addEventListener("click", () => {
    messages = [];
    log.replaceChildren();
  });
  form.elements.model.addEventListener("change", offerKeysForModel);
  offerKeysForModel();
})();
