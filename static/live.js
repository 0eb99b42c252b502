// Keeps the part of a page that has `data-socket` current. The other end is llmflow/console/live.py.
(() => {
  const SIGNED_OUT = 4401;
  const LONGEST_WAIT_MS = 30_000;
  // A picture comes each second. After the first of these waits the figures are old, and after the second
  // the socket is given up: one to a machine that has gone would stay open for many minutes.
  const STALE_MS = 3000;
  const DEAD_MS = 10_000;
  const picture = document.querySelector("[data-socket]");
  const state = document.getElementById("live-state");
  let wait = 1000;
  let drawn;
  // A link that is replaced between the press and the release gets no click.
  let isPressed = false;
  let drawnAt = new Date();

  function report(text, tone) {
    picture.classList.toggle("stale", tone === "bad");
    if (state.textContent === text) return;
    state.textContent = text;
    state.className = `pill ${tone}`;
  }

  function reportStale(why) {
    report(`Not live since ${drawnAt.toLocaleTimeString()}: ${why}`, "bad");
  }

  // A browser does not say why a socket was refused, but the page's own status does.
  async function findCause() {
    const options = { method: "HEAD", headers: { "HX-Request": "true" }, signal: AbortSignal.timeout(STALE_MS) };
    const answer = await fetch(location.pathname, options).catch(() => null);
    if (answer?.status === 401) location.reload();
    return answer?.ok
      ? "too many live pages are open, or a proxy stops WebSockets. Trying again"
      : "the gateway does not answer. Trying again";
  }

  function draw(html) {
    const focused = picture.contains(document.activeElement) && document.activeElement.id;
    const scrolled = [...picture.querySelectorAll(".scroll[id]")].map(({ id, scrollLeft }) => [id, scrollLeft]);
    // The HTML comes from a template, which has escaped every name.
    picture.innerHTML = drawn = html;
    for (const [id, left] of scrolled) document.getElementById(id)?.scrollTo(left, 0);
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  }

  function connect() {
    const socket = new WebSocket(location.origin.replace(/^http/, "ws") + picture.dataset.socket + location.search);
    let timers = [];
    let hasOpened = false;

    function stopTimers() {
      timers.forEach(clearTimeout);
    }

    function expectAnswer() {
      stopTimers();
      timers = [setTimeout(reportStale, STALE_MS, "the gateway does not answer"), setTimeout(end, DEAD_MS, {})];
    }

    function ask() {
      stopTimers();
      // A hidden tab gets no animation frames, and so stops asking for updates.
      requestAnimationFrame(() => {
        if (socket.readyState !== WebSocket.OPEN) return;
        socket.send("next");
        expectAnswer();
      });
    }

    async function end({ code }) {
      stopTimers();
      socket.onclose = socket.onmessage = null;
      socket.close();
      if (code === SIGNED_OUT) return location.reload();
      reportStale(hasOpened ? "reconnecting" : await findCause());
      setTimeout(connect, wait);
      wait = Math.min(2 * wait, LONGEST_WAIT_MS);
    }

    socket.onopen = () => {
      hasOpened = true;
      ask();
    };
    socket.onmessage = ({ data }) => {
      if (data !== drawn && !isPressed) draw(data);
      drawnAt = new Date();
      wait = 1000;
      report("Live", "good");
      ask();
    };
    socket.onclose = end;
    expectAnswer();
  }

  picture.addEventListener("pointerdown", ({ button }) => (isPressed = button === 0));
  for (const release of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
    addEventListener(release, () => (isPressed = false));
  }
  connect();
})();
