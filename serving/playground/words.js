// Shows the words that have been spoken, and marks the one that is being played.

import { $ } from "./page.js";

const UNSPACED = /[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]$/;

let words = []; // each with its times and its element
let marked = null;

export function clearWords() {
  words = [];
  marked = null;
  $("words").replaceChildren();
}

export function addWords(timestamps) {
  for (const word of timestamps) {
    const element = Object.assign(document.createElement("span"), { textContent: word.word });
    $("words").append(element, UNSPACED.test(word.word) ? "" : " ");
    words.push({ ...word, element });
  }
}

// Takes the seconds that have been played, or null once nothing plays.
export function markWord(seconds) {
  const word = seconds === null ? null : words.findLast((each) => each.start_ms <= 1000 * seconds);
  const element = word && 1000 * seconds < word.end_ms + 200 ? word.element : null;
  if (element === marked) return;
  marked?.classList.remove("spoken");
  (marked = element)?.classList.add("spoken");
  if (element) $("words").scrollTop = element.offsetTop - $("words").clientHeight / 2;
}
