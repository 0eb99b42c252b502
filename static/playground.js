// The playground's conversation. It lives only in this page, and a model's output is only ever text.
(() => {
  const [form, log, prompt, send, stop, clear] = ["playground", "conversation", "prompt", "send", "stop", "clear"].map(
    (id) => document.getElementById(id),
  );
  let messages = [];
  let running;

  function add(parent, tag, className, text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  async function* events(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let piece; !(piece = await reader.read()).done; ) {
      const lines = (unfinished + piece.value).split("\n");
      unfinished = lines.pop();
      for (const line of lines) {
        if (line.startsWith("data: ") && line !== "data: [DONE]") yield JSON.parse(line.slice(6));
      }
    }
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
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error.message ?? `The console answered ${response.status}. Reload the page.`);
  }

  async function answer(turn) {
    const [thought, text] = [add(turn, "p", "thought"), add(turn, "p", "text")];
    const about = add(turn, "p", "about small");
    const [counts, link] = [add(about, "span", "muted"), add(about, "a", "")];
    let requestId;
    try {
      for await (const event of events(await call())) {
        if (event.error) throw new Error(event.error.message);
        requestId ??= event.request_id;
        const delta = event.choices?.[0]?.delta ?? {};
        thought.textContent += delta.reasoning ?? delta.reasoning_content ?? "";
        text.textContent += delta.content ?? "";
        if (event.usage) counts.textContent = `${event.usage.prompt_tokens} tokens in, ${event.usage.completion_tokens} out`;
        log.scrollTop = log.scrollHeight;
      }
    } catch (error) {
      if (error.name === "AbortError") counts.textContent = "Stopped";
      else turn.insertBefore(add(turn, "p", "notice bad", error.message), about);
    }
    if (requestId) Object.assign(link, { textContent: "Details", href: `${form.dataset.requests}/${requestId}`, target: "_blank" });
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
    const content = prompt.value;
    messages.push({ role: "user", content });
    add(add(log, "div", "turn user"), "p", "text", content);
    prompt.value = "";
    setRunning(new AbortController());
    const reply = await answer(add(log, "div", "turn assistant"));
    if (reply) {
      messages.push({ role: "assistant", content: reply });
    } else {
      // Chat templates want the turns to alternate, so an unanswered message goes back to be sent again.
      messages.pop();
      prompt.value ||= content;
    }
    setRunning(undefined);
    prompt.focus();
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  stop.addEventListener("click", () => running?.abort());
  clear.addEventListener("click", () => {
    messages = [];
    log.replaceChildren();
  });
})();
