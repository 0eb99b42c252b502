// Uploads a batch's file, shows how much has gone, and opens the batch's page.
(() => {
  const [form, start, refusal, sending, sent, sentWords] = ["upload", "start", "refusal", "sending", "sent", "sent-words"].map(
    (id) => document.getElementById(id),
  );
  const CUT_OFF = "The upload was cut off. Check your network, and choose the file again if it has changed.";
  const megabytes = (bytes) => (bytes / 2 ** 20).toFixed(1);

  function showProgress({ loaded, total }) {
    sent.value = total ? loaded / total : 0;
    sentWords.textContent = total ? `${megabytes(loaded)} of ${megabytes(total)} MB. Keep this page open.` : "";
  }

  // `fetch` says nothing of an upload's progress.
  function call(method, url, body) {
    return new Promise((resolve, reject) => {
      const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
      request.upload.onprogress = showProgress;
      request.onerror = () => reject(new Error(CUT_OFF));
      request.onload = () => (request.status < 300 ? resolve(request.response) : reject(new Error(whyRefused(request))));
      request.open(method, url);
      request.setRequestHeader("X-CSRF-Token", form.dataset.csrfToken);
      request.send(body);
    });
  }

  function whyRefused({ status, response }) {
    if (status === 401) return "Your session has ended. Reload the page to sign in.";
    if (status === 413 && !response) return "A proxy in front of the gateway refuses a file of this size. Tell its operator.";
    return response?.error?.message ?? `The console answered ${status}. Reload the page.`;
  }

  function setSending(isSending) {
    [start.disabled, sending.hidden] = [isSending, !isSending];
    showProgress({});
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const [file] = form.elements.file.files;
    const url = `${form.dataset.url}?${new URLSearchParams({ key: form.elements.key.value, bytes: file.size })}`;
    const body = new FormData();
    body.append("purpose", "batch");
    body.append("file", file);
    refusal.hidden = true;
    setSending(true);
    try {
      // A browser reads no answer until it has sent the whole file, so ask first whether it would be refused.
      await call("GET", url);
      location.assign((await call("POST", url, body)).url);
    } catch (error) {
      Object.assign(refusal, { textContent: error.message, hidden: false });
      setSending(false);
    }
  });
  addEventListener("pageshow", () => setSending(false));
})();
