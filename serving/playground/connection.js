// Reaches the server for a page, asks for a key if it needs one, and waits for it if it is away.

import { getModel, hasKey, onKeyRefused, useKey } from "./api.js";
import { $, onSubmit, tell } from "./page.js";
import { absence, explain } from "./problems.js";

const RETRY_S = 2;
let retry = null;
let prepare = null;

async function connect() {
  clearTimeout(retry);
  try {
    const model = await getModel();
    $("model").textContent = model.id;
    for (const link of document.querySelectorAll("a.duplex")) link.hidden = !model.duplex;
    await prepare(model);
    tell("server-message", "");
    closeKeyForm();
  } catch (error) {
    if (absence(error)) {
      tell("server-message", `${absence(error)} This page will connect by itself when the server is ready.`);
      clearTimeout(retry);
      retry = setTimeout(connect, 1000 * (error.retryAfterS ?? RETRY_S));
    } else {
      tell("server-message", error.status === 401 ? "" : explain(error), true);
    }
  }
}

function openKeyForm(problem = "") {
  $("key-form").hidden = false;
  $("change-key").hidden = true;
  tell("key-message", problem, true);
  $("key").setAttribute("aria-invalid", problem !== "");
  $("key").focus();
  $("key").select();
}

function closeKeyForm() {
  if ($("key-form").contains(document.activeElement)) $("text").focus();
  $("key-form").hidden = true;
  $("change-key").hidden = !hasKey();
  $("key").value = "";
}

// `onModel` is given the server's description of its model, each time that the server has been reached.
export function start(onModel) {
  prepare = onModel;
  onKeyRefused(() => openKeyForm(hasKey() ? "That key is wrong, or no longer valid. Check it, or ask whoever runs the server." : ""));
  $("change-key").onclick = () => openKeyForm();
  onSubmit($("key-form"), () => {
    useKey($("key").value);
    for (const complaint of document.querySelectorAll("p.error")) tell(complaint.id, ""); // They were about the old key.
    connect();
  });
  connect();
}
