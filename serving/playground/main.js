// Starts the playground of a model that speaks.

import { start } from "./connection.js";
import { $ } from "./page.js";
import { setWordTimes } from "./speech.js";
import { loadVoices, setFollowsVoices } from "./voices.js";
import "./new-voice.js";

start((model) => {
  setFollowsVoices(model.follows_voices);
  $("transcribe").hidden = !model.transcriber;
  setWordTimes(Boolean(model.transcriber));
  return loadVoices();
});
