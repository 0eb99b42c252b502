// What every page has: the phone's menu, copy buttons, and forms that are sent once.
(() => {
  async function copy(button) {
    const source = document.getElementById(button.dataset.copy);
    getSelection().selectAllChildren(source);
    // The clipboard API exists only on https and loopback.
    if (navigator.clipboard) await navigator.clipboard.writeText(source.textContent);
    else document.execCommand("copy");
    button.dataset.label ??= button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = button.dataset.label), 1500);
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (button?.matches("[data-copy]")) copy(button);
    if (button?.matches("[data-print]")) print();
    if (button?.matches("[data-menu]")) button.ariaExpanded = button.ariaExpanded !== "true";
  });

  // A double click would make two keys, and show the secret of only one.
  for (const form of document.querySelectorAll("[data-once]")) {
    const button = form.querySelector("button");
    form.addEventListener("submit", () => (button.disabled = true));
    addEventListener("pageshow", () => (button.disabled = false));
  }

  // Reloading a page that shows a new secret would repeat its POST, and make a second secret.
  const secret = document.querySelector("[data-reload-as]");
  if (secret) history.replaceState(null, "", secret.dataset.reloadAs);

  document.querySelector("[aria-invalid=true]")?.focus();
})();
