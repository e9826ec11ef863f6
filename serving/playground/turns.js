// Shows the turns of the conversation, and gives them as the messages that the server takes.

import { $, attach } from "./page.js";

const turns = [];

export class Turn {
  // `media` is a list of what `read` in attachments.js gives.
  constructor(role, text = "", media = []) {
    Object.assign(this, { role, text: "", media, element: $("turn").content.firstElementChild.cloneNode(true) });
    this.element.classList.add(role);
    this.part(".who").textContent = role === "user" ? "You" : "Model";
    this.part(".media").append(...media.map(previewOf));
    turns.push(this);
    $("turns").append(this.element);
    $("no-turns").hidden = true;
    this.write(text);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  write(text) {
    const followsEnd = innerHeight + scrollY >= document.documentElement.scrollHeight - 200;
    this.text += text;
    this.part(".words").textContent = this.text;
    if (followsEnd) $("chat-form").scrollIntoView({ block: "nearest" });
  }

  note(text) {
    this.part(".note").textContent = text;
  }

  remove() {
    if (!turns.includes(this)) return;
    for (const player of this.element.querySelectorAll("audio, video")) attach(player, "src", null);
    turns.splice(turns.indexOf(this), 1);
    this.element.remove();
    $("no-turns").hidden = turns.length > 0;
  }

  get message() {
    const parts = this.media.map(({ kind, url }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } }));
    return { role: this.role, content: this.text ? [...parts, { type: "text", text: this.text }] : parts };
  }
}

export const allTurns = () => [...turns];

function previewOf({ file, kind, url }) {
  if (kind === "image") return Object.assign(new Image(), { src: url, alt: file.name });
  const player = Object.assign(document.createElement(kind), { controls: true, ariaLabel: file.name });
  attach(player, "src", file);
  return player;
}
