// Starts the playground of a model that chats: sends what is typed, said or attached, and plays the answer as it comes.

import { getVoices, Refusal, startChat } from "./api.js";
import { attachedFiles, attachFiles, MOST_BYTES, read, setAttached } from "./attachments.js";
import { start } from "./connection.js";
import { inBrowser } from "./memory.js";
import { $, ask, onSubmit, tell } from "./page.js";
import { Player } from "./player.js";
import { asSentence, explain, explainMicrophone } from "./problems.js";
import { Recording } from "./recorder.js";
import { allTurns, Turn } from "./turns.js";

const RATE = 24000;
const ENDINGS = {
  length: "The answer reached its limit, and was cut off.",
  failed: "The server failed in mid-answer, so this is only the first part.",
  lost: "The connection was lost in mid-answer, so this is only the first part.",
  stopped: "Stopped.",
};
const TOO_LONG = "The conversation has grown too long for the server. Remove a file, or start a new conversation.";

let player = null;
let request = null;
let answered = Promise.resolve(); // once the last answer has settled
let recording = null;
const say = (text, isError) => tell("message", text, isError);

function stop() {
  request?.abort();
  player?.stop();
}

function showStop() {
  const isIdle = !request && !player?.playing;
  if (isIdle && document.activeElement === $("stop")) $("text").focus();
  $("stop").disabled = isIdle;
}

function play(own) {
  player?.stop();
  (player = own).play().then(showStop);
  showStop();
}

// Writes and plays an answer, in either dialect of the route. Resolves to "stop", or to a key of ENDINGS.
async function receive(chunks, answer, own, signal) {
  for await (const chunk of chunks) {
    signal.throwIfAborted();
    if (chunk.error) return "failed";
    const { delta, finish_reason: ending } = chunk.choices[0];
    const sound = chunk.modality === "audio" ? delta.content : delta.audio?.data;
    if (chunk.modality !== "audio" && delta.content) answer.write(delta.content);
    if (sound) {
      if (!own.seconds) own.open(RATE, 1);
      answer.part(".sound").hidden = false;
      own.push(Uint8Array.from(atob(sound), (character) => character.charCodeAt(0)));
    }
    if (ending) return ending;
  }
  signal.throwIfAborted();
  return "lost";
}

// Says why a message was refused. The server names a file by its place, and the user knows it by its name.
function explainRefusal(error, turns) {
  if (error.file) return `“${error.file.name}” cannot be read any more. Attach it again.`;
  if (error.status === 413 || (error.status === 400 && /may have/.test(error.message) && /token|conversation/.test(error.message))) return TOO_LONG;
  const [, turn, part] = (error instanceof Refusal && /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(error.param)) || [];
  const file = turns[turn]?.media[part]?.file;
  return file ? `“${file.name}” cannot be used. ${asSentence(error.message.replace(/^\S+: /, ""))}` : explain(error);
}

async function converse(text, files, voice, own, signal) {
  let question, answer, turns, ending;
  try {
    question = new Turn("user", text, await Promise.all(files.map(read)));
    turns = allTurns();
    const speech = voice ? { modalities: ["text", "audio"], audio: { voice, format: "pcm16" } } : { modalities: ["text"] };
    const fields = { messages: turns.map((turn) => turn.message), mm_processor_kwargs: { use_audio_in_video: true }, ...speech };
    say("Waiting for the answer…");
    const chunks = await startChat(fields, signal);
    say("");
    own.canvas = (answer = new Turn("assistant")).part("canvas");
    answer.part(".replay").onclick = () => {
      stop();
      play(own);
    };
    ending = await receive(chunks, answer, own, signal);
  } catch (error) {
    ending = signal.aborted ? "stopped" : error;
  }
  own.finish();
  if (answer?.text || ending === "stop") return answer.note(ENDINGS[ending] ?? (answer.text ? "" : "The model said nothing."));
  // With no answer, the message goes back to where it can be mended and sent again.
  for (const turn of [question, answer]) turn?.remove();
  $("text").value = [text, $("text").value].filter(Boolean).join("\n");
  setAttached([...files, ...attachedFiles()]);
  if (ending === "stopped") say(ENDINGS.stopped);
  else say(ending instanceof Error ? explainRefusal(ending, turns) : "The answer did not come. Send the message again.", true);
}

function send() {
  if (recording) return recording.stop(); // which sends it
  const [text, files, voice] = [$("text").value.trim(), attachedFiles(), $("chat-voice").value];
  if (!text && !files.length) return say("There is nothing to send. Type, talk or attach something.", true);
  const sent = allTurns().flatMap((turn) => turn.media.map(({ file }) => file));
  if ([...sent, ...files].reduce((total, file) => total + file.size, 0) > MOST_BYTES) return say(TOO_LONG, true);
  stop();
  $("text").value = "";
  setAttached([]);
  const own = new Player(document.createElement("canvas"));
  const asked = (request = new AbortController());
  if (voice) play(own); // now, while the click still permits sound
  showStop();
  answered = answered.then(async () => {
    await converse(text, files, voice, own, asked.signal);
    if (request === asked) request = null;
    showStop();
  });
}

function showRecording(seconds) {
  const isOn = seconds !== null;
  $("talk").textContent = isOn ? "Stop and send" : "Talk";
  $("talk").classList.toggle("danger", isOn);
  $("recorded").hidden = !isOn;
  $("recorded").textContent = `● ${seconds} s`;
}

async function talk() {
  if (!navigator.mediaDevices) return say("A browser records only on localhost or over HTTPS. Attach a file instead.", true);
  if (recording) return recording.stop();
  stop();
  say("Waiting for the microphone. The browser may ask you to allow it.");
  const own = (recording = new Recording((seconds) => {
    if (seconds === 0) say("");
    showRecording(seconds);
  }));
  const clip = await own.clip.catch((error) => error);
  showRecording(null);
  if (own !== recording) return;
  recording = null;
  if (clip instanceof Error) return say(explainMicrophone(clip), true);
  if (!clip) return say("");
  setAttached([...attachedFiles(), new File([clip], "Your recording", { type: "audio/webm" })]);
  send();
}

async function clear() {
  if (allTurns().length && !(await ask("Start a new conversation? This one is not kept.", "Start anew"))) return;
  recording?.stop();
  recording = null;
  stop();
  await answered;
  for (const turn of allTurns()) turn.remove();
  say("");
  $("text").focus();
}

function takeFiles(event, files) {
  if (!files.length) return;
  event.preventDefault();
  say(attachFiles(files), true);
}

onSubmit($("chat-form"), send);
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return; // 229: Safari's composing
  event.preventDefault();
  send();
};
$("text").onpaste = (event) => takeFiles(event, event.clipboardData.getData("text/plain") ? [] : event.clipboardData.files);
document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
document.ondrop = (event) => takeFiles(event, event.dataTransfer.files);
$("files").onchange = (event) => {
  takeFiles(event, $("files").files);
  $("files").value = "";
};
$("attach").onclick = () => $("files").click();
$("talk").onclick = talk;
$("stop").onclick = stop;
$("clear").onclick = clear;
$("chat-voice").onchange = () => inBrowser.set("chat-voice", $("chat-voice").value);

start(async () => {
  const { names } = await getVoices();
  $("chat-voice").replaceChildren(...names.map((name) => new Option(`Aloud, as ${name}`, name)), new Option("In text alone", ""));
  if ([...names, ""].includes(inBrowser.get("chat-voice"))) $("chat-voice").value = inBrowser.get("chat-voice");
});
