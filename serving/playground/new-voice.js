// The form that adds a voice. The clip that it shows is always the one that it saves.

import { addVoice, getVoices, transcribe } from "./api.js";
import { $, ask, attach, onSubmit, soundSource, tell } from "./page.js";
import { explain, explainMicrophone } from "./problems.js";
import { LONGEST_S, Recording } from "./recorder.js";
import { chooseVoice, chosenVoice, refreshVoices } from "./voices.js";

const FIELD_AT_FAULT = { name: "name", ref_text: "transcript" };

let clip = null;
let heard = null; // what the server heard in that clip
let recording = null;
let recorded = null; // resolves once the recording has become the clip
const silenceOthers = soundSource(() => $("preview").pause());
const say = (text, isError) => tell("voice-message", text, isError);

function showClip(blob) {
  if (heard === $("transcript").value) $("transcript").value = ""; // It was that of the last clip.
  heard = null;
  clip = blob;
  attach($("preview"), "src", blob);
  $("preview").load();
  $("preview").hidden = !blob;
}

function showRecording(seconds) {
  const isOn = seconds !== null;
  $("record").textContent = isOn ? "Stop recording" : "Record";
  $("record").classList.toggle("danger", isOn);
  $("recorded").hidden = !isOn;
  $("recorded").textContent = `● ${seconds} s`;
}

function dropRecording() {
  recording?.stop();
  recording = null;
  showRecording(null);
}

async function record() {
  silenceOthers();
  say("Waiting for the microphone. The browser may ask you to allow it.");
  const own = (recording = new Recording((seconds) => {
    if (seconds === 0) {
      $("clip").value = "";
      showClip(null);
      say("");
    }
    if (seconds >= LONGEST_S) say(`The recording was ended after ${LONGEST_S} seconds. 10 to 20 seconds works best.`);
    if (own === recording) showRecording(seconds);
  }));
  const made = await own.clip.catch((error) => error);
  if (own !== recording) return;
  dropRecording();
  if (made instanceof Blob) showClip(made);
  else say(explainMicrophone(made), true);
}

function pressRecord() {
  if (!navigator.mediaDevices) say("A browser records only on localhost or over HTTPS. Choose a file instead.", true);
  else if (!recording) recorded = record();
  else if (recording.recorder) recording.stop();
}

function chooseFile() {
  dropRecording();
  showClip($("clip").files[0] ?? null);
  say("");
}

async function finishRecording() {
  if (recording?.recorder) {
    recording.stop();
    await recorded;
  }
  dropRecording();
}

// Fills in the transcript, for the user to read and correct before it is saved.
async function writeTranscript() {
  await finishRecording();
  if (!clip) return say("Record or choose a clip first.", true);
  const [own, typed] = [clip, $("transcript").value];
  say("Listening…");
  const text = await transcribe(own).catch((error) => error);
  if (own !== clip) return;
  if (text instanceof Error) return say(explain(text), true);
  if (!text) return say("No speech was heard in that clip.", true);
  if ($("transcript").value !== typed) return say(`What you typed was kept. The server heard: ${text}`);
  $("transcript").value = heard = text;
  $("transcript").focus();
  say("This is what the server heard. Correct any mistakes before you save.");
}

// The server takes names that differ only in case or Unicode form for one.
const folded = (name) => name.normalize("NFC").toLowerCase().toUpperCase();

// The list is fetched anew, since someone else may have taken the name.
async function mayTake(name) {
  const taken = (await getVoices()).names.find((other) => other !== "default" && folded(other) === folded(name));
  return !taken || ask(`There is already a voice called “${taken}”. Replace it with this clip?`, "Replace it");
}

// Resolves to the id of the control that the user needs next, if it is not the Save button.
async function store() {
  await finishRecording();
  if (!clip) {
    say("Record or choose a clip first.", true);
    return "record";
  }
  say("");
  if (!(await mayTake($("name").value.trim()))) {
    say("Nothing was saved. Give this voice another name.");
    return "name";
  }
  say("Saving…");
  const { name } = await addVoice($("name").value, $("transcript").value, clip);
  $("voice-form").reset();
  showClip(null);
  await refreshVoices();
  chooseVoice(name);
  say(chosenVoice() ? `Saved “${name}”, which is now the chosen voice.` : `Saved “${name}”. This model will not speak in it.`);
}

// The fields are locked meanwhile, so that nothing new is wiped along with what was saved.
async function save() {
  if ($("voice-fields").disabled) return;
  $("save").focus();
  $("save").ariaDisabled = $("voice-fields").disabled = true;
  const next = await store().catch((error) => {
    say(explain(error), true);
    return FIELD_AT_FAULT[error.param];
  });
  $("save").ariaDisabled = $("voice-fields").disabled = false;
  if (next) $(next).focus();
}

onSubmit($("voice-form"), save);
$("record").onclick = pressRecord;
$("transcribe").onclick = writeTranscript;
$("clip").onchange = chooseFile;
$("preview").onplay = silenceOthers;
