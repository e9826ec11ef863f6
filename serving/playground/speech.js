// Speaks the text, says how that is going, and offers the result.

import { startSpeech } from "./api.js";
import { keepField } from "./memory.js";
import { $, attach, onSubmit, soundSource, tell } from "./page.js";
import { Player } from "./player.js";
import { asSentence, explain } from "./problems.js";
import { chosenVoice, refreshVoices } from "./voices.js";
import { addWords, clearWords, markWord } from "./words.js";

const PATIENCE_MS = 4000;
const QUEUED = "Still waiting for the server. Other requests may be ahead of yours, and a voice's first use takes longer. Keep waiting, or press Stop.";
const STALLED = "The server has sent nothing for a while. Keep waiting, or press Stop.";
const ENDINGS = {
  length: "The speech ran on or looped, and was cut off. Speak again for another try.",
  failed: "The server failed in mid-speech, so this is only the first part. Speak again; if it fails again, the server's log says why.",
  lost: "The connection was lost in mid-speech, so this is only the first part. Check that the server is running, then speak again.",
};

let player = null;
let request = null;
let wordTimes = false;
const silenceOthers = soundSource(stop);

export function setWordTimes(available) {
  wordTimes = available;
}

function stop() {
  request?.abort();
  player?.stop();
}

async function whilePlaying(playing) {
  $("stop").disabled = false;
  await playing;
  if (player.playing) return; // Something newer has begun.
  if (document.activeElement === $("stop")) $("speak").focus();
  $("stop").disabled = true;
}

// Plays the speech as it comes. Resolves to how it ended: "stop", or a key of ENDINGS.
async function receive(into, signal) {
  const fields = {
    input: $("text").value,
    voice: chosenVoice(),
    speed: Number($("speed").value),
    instructions: $("instructions").value.trim() || null,
    word_timestamps: wordTimes,
  };
  const started = performance.now();
  let impatience = null;
  const report = (now, afterAWhile) => {
    tell("message", now);
    clearTimeout(impatience);
    impatience = setTimeout(() => tell("message", afterAWhile), PATIENCE_MS);
  };
  try {
    report("Waiting for the first audio…", QUEUED);
    const { rate, channels, seed, warning, events } = await startSpeech(fields, signal);
    into.open(rate, channels);
    $("seed").textContent = seed;
    for await (const event of events) {
      signal.throwIfAborted();
      report(asSentence(warning), STALLED);
      if (event.type === "speech.audio.error") return "failed";
      if (event.type === "speech.audio.done") {
        $("made-in").textContent = `${((performance.now() - started) / 1000).toFixed(2)} s`;
        return event.finish_reason;
      }
      if (event.type === "speech.audio.timestamps") {
        addWords(event.timestamps);
        continue;
      }
      if (!into.seconds) $("first-audio").textContent = `${Math.round(performance.now() - started)} ms`;
      into.push(Uint8Array.from(atob(event.audio), (character) => character.charCodeAt(0)));
      $("length").textContent = `${into.seconds.toFixed(1)} s`;
    }
    signal.throwIfAborted();
    return "lost";
  } finally {
    clearTimeout(impatience);
  }
}

function offer(isWhole) {
  attach($("download"), "href", player.wav());
  $("download").download = isWhole ? "speech.wav" : "speech-incomplete.wav";
  $("download").textContent = isWhole ? "Download WAV" : "Download the incomplete WAV";
  $("result").hidden = false;
}

async function speak() {
  stop();
  silenceOthers();
  const own = (player = new Player($("waveform"), markWord));
  clearWords();
  const { signal } = (request = new AbortController());
  for (const id of ["first-audio", "length", "made-in", "seed"]) $(id).textContent = "–";
  $("result").hidden = true;
  whilePlaying(own.play());
  const ending = await receive(own, signal).catch((error) => error);
  own.finish();
  if (own !== player) return;
  if (own.seconds) offer(ending === "stop");
  if (signal.aborted) {
    tell("message", "Stopped.");
  } else if (ending instanceof Error) {
    tell("message", explain(ending), true);
    if (ending.param === "voice") refreshVoices();
  } else if (ending in ENDINGS) {
    tell("message", ENDINGS[ending], true);
  } else if (!own.seconds) {
    tell("message", "The model said nothing. Speak again, or change the text.", true);
  }
}

for (const id of ["text", "speed", "instructions"]) keepField($(id));
onSubmit($("speak-form"), speak);
$("stop").onclick = stop;
$("replay").onclick = () => {
  silenceOthers();
  whilePlaying(player.play());
};
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("speak-form").requestSubmit();
};
