// Says what went wrong and what to do about it. The server's own messages are written for programmers.

import { Refusal, Unreachable } from "./api.js";

const GOOD_CLIP = "Use 10 to 20 seconds of speech.";
const NO_SUCH_VOICE = "That voice is no longer on the server. Choose another, or add it again.";
const NO_ANSWER = "The server cannot be reached.";

// For each field that the server may refuse: what its message holds, and what the user is told. The first match counts.
const FIELDS = {
  input: [
    [/no text/, "There is nothing to speak. Type some text."],
    [/at most|shorter/, "The text is too long. Speak it in parts."],
  ],
  instructions: [
    [/needs/, "This model needs instructions. Describe the voice that you want."],
    [/cannot honour/, "This model takes no instructions. Empty that field."],
    [/at most|shorten/, "The instructions are too long. Shorten them."],
  ],
  ambient_sound: [[/needs/, "This model makes sound effects, which this page cannot ask for. Use the API."]],
  voice: [[/no voice called/, NO_SUCH_VOICE]],
  ref_audio: [[/too long|no room/, `This voice's clip is too long for the model. Add the voice again. ${GOOD_CLIP}`]],
  ref_text: [[/./, "What is said in the voice's clip is too long for the model. Give only the clip's words, or none."]],
  name: [
    [/voices already/, "The server holds as many voices as it can. Remove one first."],
    [/default/, "The name “default” stands for no voice. Choose another name."],
    [/./, "That name cannot be used. Give 1 to 100 characters, with no slash or backslash."],
  ],
  file: [[/./, "The file is not audio that the server can read. Use WAV, MP3, FLAC, Ogg, M4A or WebM."]],
  audio_sample: [
    [/too short|is empty/, `The clip is too short. ${GOOD_CLIP}`],
    [/too long|no room|MiB/, `The clip is too long. ${GOOD_CLIP}`],
    [/silent/, "The clip is silent. Check the microphone, and record it again."],
    [/./, "The file is not audio that the server can read. Use WAV, MP3, FLAC, Ogg, M4A or WebM."],
  ],
};

const MICROPHONE = {
  NotAllowedError: "This page may not use the microphone. Allow it in the browser's settings for this site, or choose a file.",
  NotFoundError: "No microphone was found. Connect one, or choose a file.",
  NotReadableError: "The microphone cannot be opened. Close other programs that use it, or choose a file.",
};

export const asSentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1)}.`;

export const explainMicrophone = (error) => MICROPHONE[error.name] ?? "This browser could not record. Choose a file instead.";

// Says why the server is away, if that is the trouble. It may well come back.
export function absence(error) {
  if (error instanceof Unreachable || error.status === 502 || error.status === 504) return NO_ANSWER;
  return error.status === 503 ? "The server is still starting, or is stopping." : null;
}

export function explain(error) {
  if (absence(error) === NO_ANSWER) return `${NO_ANSWER} Check that it is running and that you are online, then try again.`;
  if (error instanceof Refusal) return explainRefusal(error);
  console.error(error);
  return "Something went wrong in this page. Reload it, and try again.";
}

function explainRefusal(refusal) {
  const { status, code, param, message, retryAfterS } = refusal;
  const later = retryAfterS > 5 ? `Try again in ${retryAfterS} seconds.` : "Try again in a moment.";
  if (code === "voices_forbidden") return "Your key may speak, but may not add, hear or remove voices. Use another key, or ask whoever runs the server.";
  if (code === "voice_not_found") return NO_SUCH_VOICE;
  if (status === 401) return "The server needs a valid API key. Enter one at the top of the page, then try again.";
  if (status === 403) return "The server does not take requests from a page at this address. Ask whoever runs it to allow this site.";
  if (status === 408) return "The upload stalled. Check your connection, then try again.";
  if (status === 413) return "That is more than the server takes at once. Use a shorter clip or text.";
  if (status === 429) return `The server is busy: its queue is full, or your key has as much speech under way as it may. ${later}`;
  if (status === 503) return `${absence(refusal)} ${later}`;
  if (status >= 500) return "The server failed to do this. Try again; if it fails again, the server's log says why.";
  const known = FIELDS[param]?.find(([pattern]) => pattern.test(message));
  return known?.[1] ?? `The server refused this. ${asSentence(message) || "Reload the page, and try again."}`;
}
