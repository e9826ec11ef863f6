// Starts the page of a model that listens while it speaks: sends the microphone and the camera, and plays and writes what comes.

import { getVoices } from "./api.js";
import { start } from "./connection.js";
import { Camera, Loudspeaker, Microphone } from "./devices.js";
import { Line } from "./line.js";
import { inBrowser } from "./memory.js";
import { $, onSubmit, tell } from "./page.js";
import { asSentence } from "./problems.js";

const MOST_TURNS = 500;
const ENDINGS = {
  resource_exhausted: "The server has as many calls as it can keep up with, or your key has. Try again in a moment.",
  ref_audio_required: "This model has no voice of its own. Store one on the server, and choose it here.",
  voice_not_found: "That voice is no longer on the server. Choose another.",
  server_stopping: "The call ended because the server is stopping.",
  key_withdrawn: "The call ended because your key is no longer valid.",
  internal_error: "The server failed, and the call ended. Its log says why.",
};
const LOST = "The connection to the server was lost, or could not be made. Check it and your key, then call again.";
const DEVICES = {
  NotAllowedError: (name) => `This page may not use the ${name}. Allow it in the browser's settings for this site.`,
  NotFoundError: (name) => `No ${name} was found.`,
};

let call = null;
let sampleRate = null;
const say = (text, isError) => tell("message", text, isError);
const explainDevice = (error, name) => DEVICES[error.name]?.(name) ?? `The ${name} cannot be opened. Close other programs that use it.`;
const base64Of = (pcm) => btoa(String.fromCharCode(...new Uint8Array(pcm.buffer)));
const pcmOf = (text) => new Int16Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);

class Call {
  microphone = new Microphone();
  loudspeaker = new Loudspeaker(sampleRate);
  camera = null;
  line = null;
  turn = null; // the latest: its id, its row of the transcript, and how much of its sound has come
  isMuted = false;
  samples = 0; // that have been sent
  began = performance.now();

  async begin() {
    say("Waiting for the microphone. The browser may ask you to allow it.");
    try {
      await this.microphone.open((pcm) => this.send(pcm), () => this.end("The microphone was disconnected.", true));
    } catch (error) {
      return this.end(explainDevice(error, "microphone"), true);
    }
    if (call !== this) return;
    say("Calling…");
    const chosen = { voice: $("call-voice").value, instructions: $("text").value.trim() || null };
    const session = { ...chosen, sample_rate_hz: this.microphone.context.sampleRate, extra_body: { auto_response: true } };
    this.line = new Line(session, (event) => {
      this.receive(event);
      show();
    });
  }

  send(pcm) {
    $("meter").value = Math.sqrt(Math.max(...pcm) / 32768);
    if (!this.line?.takesSound) return;
    const unit = (this.microphone.context.sampleRate * this.unitMs) / 1000;
    const endsUnit = (this.samples % unit) + pcm.length >= unit;
    const frame = endsUnit && this.camera?.frame();
    this.samples += pcm.length;
    this.line.send("input_audio_buffer.append", { audio: base64Of(pcm), ...(frame && { video_frames: [frame] }) });
  }

  receive(event) {
    switch (event.type) {
      case "session.created":
      case "session.resumed":
        this.unitMs = event.session.capabilities.chunk_period_ms;
        return say("Connected. The model hears you, also while it speaks.");
      case "response.created":
        return (this.turn = { id: event.response_id, row: addRow(performance.now() - this.began), ms: 0, isOpen: true });
      case "response.output_audio.delta":
        return this.play(event);
      case "response.output_audio_transcript.delta":
        return write(this.turn.row, event.delta);
      case "response.done":
        if (event.response.status === "cancelled") this.silence();
        return (this.turn.isOpen = false);
      case "error":
        return say((this.problem = ENDINGS[event.error.code] ?? `The server refused this. ${asSentence(event.error.message)}`), true);
      case "session.closed":
      case "session.expired":
        return this.end(ENDINGS[event.reason] ?? this.problem ?? "The server ended the call.", true);
      case "line.dropped":
        return say("The connection was lost. Reconnecting…", true);
      case "line.ended":
        return this.end((!this.unitMs && this.problem) || LOST, true);
    }
  }

  play({ delta, metadata }) {
    const turn = this.turn;
    if (turn.isSilenced || !delta) return;
    turn.ms = metadata.audio_duration_ms;
    this.loudspeaker.play(pcmOf(delta), metadata.end_of_turn ? 0 : this.unitMs / 1000, () => {
      this.line.send("playback.ack", { response_id: turn.id, played_ms: metadata.audio_duration_ms });
      show();
    });
  }

  silence() {
    this.loudspeaker.stop();
    this.turn.isSilenced = true;
    this.turn.row.querySelector(".note").textContent = "Interrupted.";
  }

  interrupt() {
    this.line.send("playback.ack", { response_id: this.turn.id, played_ms: Math.max(this.turn.ms - this.loudspeaker.waitingMs, 0) });
    this.line.send("output_audio_buffer.clear");
    this.silence();
  }

  async toggleCamera() {
    this.camera?.close();
    const own = (this.camera = this.camera ? null : new Camera());
    await own?.open($("preview-video")).catch((error) => {
      if (this.camera === own) this.camera = null;
      say(explainDevice(error, "camera"), true);
      show();
    });
  }

  end(message, isError) {
    if (call !== this) return;
    call = null;
    for (const part of [this.line, this.microphone, this.camera, this.loudspeaker]) part?.close();
    say(message, isError);
    show();
  }
}

function addRow(elapsedMs) {
  const row = $("turn").content.firstElementChild.cloneNode(true);
  const seconds = Math.floor(elapsedMs / 1000);
  row.querySelector(".who").textContent = `Model, at ${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
  $("transcript-log").append(row);
  if ($("transcript-log").children.length > MOST_TURNS) $("transcript-log").firstElementChild.remove();
  $("transcript-log").hidden = false;
  $("no-turns").hidden = true;
  return row;
}

function write(row, text) {
  const log = $("transcript-log");
  const followsEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 100;
  row.querySelector(".words").append(text);
  if (followsEnd) log.scrollTop = log.scrollHeight;
}

function show() {
  const focused = document.activeElement;
  $("call").textContent = call ? "Hang up" : "Call";
  $("call").className = call ? "danger" : "primary";
  $("call-settings").disabled = Boolean(call);
  $("meter").hidden = !call;
  $("mute").disabled = $("camera").disabled = !call?.unitMs;
  $("mute").textContent = call?.isMuted ? "Unmute" : "Mute";
  $("camera").textContent = call?.camera ? "Turn camera off" : "Turn camera on";
  $("preview-video").hidden = !call?.camera;
  $("interrupt").disabled = !call?.turn || call.turn.isSilenced || !(call.turn.isOpen || call.loudspeaker.sources.size);
  // From "Interrupt" the focus must not go to "Hang up", where a second press would end the call.
  if (focused.matches(":disabled")) $($("mute").disabled ? "call" : "mute").focus();
}

function onPress(id, action) {
  $(id).onclick = () => {
    action();
    show();
  };
}

onSubmit($("call-form"), () => {
  if (call) return call.end("The call has ended.");
  if (!navigator.mediaDevices) return say("A browser records only on localhost or over HTTPS.", true);
  if (!sampleRate) return say("This page has not reached the server yet.", true);
  (call = new Call()).begin();
  show();
});
onPress("mute", () => (call.microphone.muted = call.isMuted = !call.isMuted));
onPress("camera", () => call.toggleCamera());
onPress("interrupt", () => call.interrupt());
$("call-voice").onchange = () => inBrowser.set("call-voice", $("call-voice").value);
window.onpagehide = () => call?.end("The call has ended.");

start(async (model) => {
  const { names } = await getVoices();
  $("call-voice").replaceChildren(...names.map((name) => new Option(name, name)));
  if (names.includes(inBrowser.get("call-voice"))) $("call-voice").value = inBrowser.get("call-voice");
  sampleRate = model.sample_rate;
});
