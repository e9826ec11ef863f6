// Starts the playground of a model that speaks.

import { start } from "./connection.js";
import { loadVoices, setFollowsVoices } from "./voices.js";
import "./new-voice.js";
import "./speech.js";

start((model) => {
  setFollowsVoices(model.follows_voices);
  return loadVoices();
});
