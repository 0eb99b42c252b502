// Keeps the pools on the fair-share page current. The other end is llmflow/console/live.py.
(() => {
  const SIGNED_OUT = 4401;
  const LONGEST_WAIT_MS = 30_000;
  const pools = document.getElementById("pools");
  const state = document.getElementById("live-state");
  let wait = 1000;
  let drawn;

  function report(text, tone) {
    if (state.textContent === text) return;
    state.textContent = text;
    state.className = `pill ${tone}`;
  }

  function connect() {
    const socket = new WebSocket(location.origin.replace(/^http/, "ws") + pools.dataset.socket);
    // A hidden tab gets no animation frames, and so stops asking for updates.
    const ask = () => requestAnimationFrame(() => socket.readyState === WebSocket.OPEN && socket.send("next"));
    socket.onopen = ask;
    socket.onmessage = ({ data }) => {
      // The HTML comes from a template, which has escaped every name.
      if (data !== drawn) pools.innerHTML = drawn = data;
      wait = 1000;
      report("Live", "good");
      ask();
    };
    socket.onclose = ({ code }) => {
      if (code === SIGNED_OUT) return location.reload();
      report("Not live: reconnecting", "bad");
      setTimeout(connect, wait);
      wait = Math.min(2 * wait, LONGEST_WAIT_MS);
    };
  }

  connect();
})();
