// Calls the server with the user's key.

import { inTab } from "./memory.js";

// The server answered with an error.
export class Refusal extends Error {
  constructor(reply, error) {
    super(error?.message ?? "");
    this.status = reply.status;
    this.code = error?.code;
    this.param = error?.param;
    this.retryAfterS = Number(reply.headers.get("Retry-After")) || null;
  }
}

// No whole answer came.
export class Unreachable extends Error {}

let key = inTab.get("key") ?? "";
let keyRefused = () => {};

export const hasKey = () => key !== "";

export function useKey(given) {
  key = given.trim();
  inTab.set("key", key);
}

export function onKeyRefused(action) {
  keyRefused = action;
}

function unreachable(cause) {
  throw new Unreachable(cause.message, { cause });
}

async function call(path, options = {}) {
  // A header holds bytes, and the server reads them as UTF-8.
  const token = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte)).join("");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${token}` }) };
  const reply = await fetch(path, { ...options, headers }).catch(unreachable);
  if (reply.ok) return reply;
  if (reply.status === 401) keyRefused();
  const body = await reply.json().catch(() => null);
  throw new Refusal(reply, body?.error);
}

const json = async (path, options) => (await call(path, options)).json().catch(unreachable);
const voicePath = (name) => `v1/audio/voices/${encodeURIComponent(name)}`;

export const getModel = async () => (await json("v1/models")).data[0];
export const deleteVoice = (name) => json(voicePath(name), { method: "DELETE" });
export const getClip = async (name) => (await call(`${voicePath(name)}/audio`)).blob().catch(unreachable);

export async function getVoices() {
  const { voices, uploaded_voices: stored } = await json("v1/audio/voices");
  return { names: voices.map((voice) => voice.id ?? voice), stored };
}

export function addVoice(name, transcript, clip) {
  const body = new FormData();
  body.set("name", name);
  body.set("ref_text", transcript);
  body.set("audio_sample", clip, "clip");
  return json("v1/audio/voices", { method: "POST", body });
}

export async function transcribe(clip) {
  const body = new FormData();
  body.set("file", clip, "clip");
  return (await json("v1/audio/transcriptions", { method: "POST", body })).text;
}

// Resolves once the first audio is ready. Events are asked for, since only their last one proves that speech is whole.
export async function startSpeech(fields, signal) {
  const body = JSON.stringify({ ...fields, response_format: "pcm", stream_format: "sse" });
  const reply = await call("v1/audio/speech", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
  return {
    rate: Number(reply.headers.get("X-Sample-Rate")),
    channels: Number(reply.headers.get("X-Channels")),
    seed: reply.headers.get("X-Seed"),
    // The header may have been cut inside an escape, which this reader forgives.
    warning: new URLSearchParams(`text=${reply.headers.get("X-Warning") ?? ""}`).get("text"),
    events: eventsOf(reply),
  };
}

// Resolves once the reply has begun, to its chunks.
export async function startChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true });
  return eventsOf(await call("v1/chat/completions", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal }));
}

// A page cannot set a WebSocket's headers, so the key goes in a subprotocol, which may hold only a few kinds of character.
export function openSocket(path) {
  const token = encodeURIComponent(key).replaceAll("(", "%28").replaceAll(")", "%29");
  const url = new URL(path, document.baseURI).href.replace(/^http/, "ws");
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${token}`] : []);
}

// Yields a reply's server-sent events until it ends, or its connection does.
async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read().catch(() => ({ done: true }))).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}
