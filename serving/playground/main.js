// The playground. What users or the server wrote goes into the page as text, never as markup.

import { Player } from "./player.js";

const $ = (id) => document.getElementById(id);
let speaking = null;
let recorder = null;
let clip = null;

function tell(id, text, isError = false) {
  $(id).textContent = text;
  $(id).classList.toggle("error", isError);
}

function show(element, property, blob) {
  URL.revokeObjectURL(element[property]);
  element[property] = URL.createObjectURL(blob);
  element.hidden = false;
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const reply = await fetch(path, { ...options, headers });
  if (reply.ok) return reply;
  if (reply.status === 401) $("key-form").hidden = false;
  const body = await reply.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered ${reply.status}`);
}

async function loadVoices(chosen = "default") {
  const { voices } = await (await call("v1/audio/voices")).json();
  $("voice").replaceChildren(...voices.map((voice) => new Option(voice.name ?? voice, voice.id ?? voice)));
  $("voice").value = chosen;
}

async function connect() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    await loadVoices();
    $("key-form").hidden = true;
    tell("message", "");
  } catch (error) {
    tell("message", error.message, true);
  }
}

function stop() {
  speaking?.request.abort();
  speaking?.player.stop();
}

async function receive(player, signal) {
  const fields = {
    input: $("text").value,
    voice: $("voice").value,
    speed: Number($("speed").value),
    instructions: $("instructions").value.trim() || null,
    response_format: "pcm",
    stream_format: "audio",
  };
  const headers = { "Content-Type": "application/json" };
  const started = performance.now();
  const reply = await call("v1/audio/speech", { method: "POST", headers, body: JSON.stringify(fields), signal });
  player.open(Number(reply.headers.get("X-Sample-Rate")), Number(reply.headers.get("X-Channels")));
  $("seed").textContent = reply.headers.get("X-Seed");
  // The header may have been cut inside an escape, which this reader forgives.
  tell("message", new URLSearchParams(`text=${reply.headers.get("X-Warning") ?? ""}`).get("text"));
  const reader = reply.body.getReader();
  for (let piece; !(piece = await reader.read()).done; ) {
    if (!player.samples) $("first-audio").textContent = `${Math.round(performance.now() - started)} ms`;
    player.push(piece.value);
    $("length").textContent = `${player.seconds.toFixed(1)} s`;
  }
  $("made-in").textContent = `${((performance.now() - started) / 1000).toFixed(2)} s`;
  const outcome = await (await call(`v1/audio/speech/${reply.headers.get("X-Request-Id")}`, { signal })).json();
  if (outcome.finish_reason === "length") tell("message", "The speech ran on or looped, and was cut off.", true);
  if (!player.samples) tell("message", "The model said nothing.", true);
}

async function speak() {
  stop();
  const { player, request } = (speaking = { player: new Player($("waveform")), request: new AbortController() });
  for (const id of ["first-audio", "length", "made-in", "seed"]) $(id).textContent = "–";
  tell("message", "");
  $("download").hidden = true;
  $("stop").disabled = false;
  try {
    await receive(player, request.signal);
  } catch (error) {
    if (!request.signal.aborted) tell("message", error.message, true);
  }
  player.complete = true;
  if (speaking.player === player && player.samples) show($("download"), "href", player.wav());
  await player.ended;
  if (speaking.player === player) $("stop").disabled = true;
}

function choose(blob) {
  clip = blob;
  show($("preview"), "src", blob);
  tell("voice-message", "");
}

async function record() {
  if (recorder) return recorder.stop();
  if (!navigator.mediaDevices) throw new Error("a browser records only on localhost or over HTTPS; choose a file");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  recorder = new MediaRecorder(microphone);
  recorder.ondataavailable = (event) => choose(event.data);
  recorder.onstop = () => {
    microphone.getTracks().forEach((track) => track.stop());
    recorder = null;
    $("clip").value = "";
    $("record").textContent = "Record";
  };
  recorder.start();
  $("record").textContent = "Stop recording";
}

async function saveVoice() {
  if (!clip) throw new Error("record or choose a clip first");
  const body = new FormData();
  body.set("name", $("name").value);
  body.set("ref_text", $("transcript").value);
  body.set("audio_sample", clip, "clip");
  const { name } = await (await call("v1/audio/voices", { method: "POST", body })).json();
  await loadVoices(name);
  tell("voice-message", `Saved ${name}, which is now the chosen voice.`);
}

function on(id, kind, action, messageId) {
  $(id).addEventListener(kind, (event) => {
    event.preventDefault();
    action().catch((error) => tell(messageId, error.message, true));
  });
}

on("key-form", "submit", connect, "message");
on("speak-form", "submit", speak, "message");
on("voice-form", "submit", saveVoice, "voice-message");
on("record", "click", record, "voice-message");
$("stop").onclick = stop;
$("clip").onchange = () => $("clip").files[0] && choose($("clip").files[0]);
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("speak-form").requestSubmit();
};
connect();
