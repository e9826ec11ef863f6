// Holds the files that will go with the next message, and makes the parts of a message from them.

import { $ } from "./page.js";

export const MOST_BYTES = 45 << 20; // in a whole conversation. In base64 that nearly fills a request.

// A browser often gives no type for these.
const ENDINGS = { image: /\.(heic|avif|webp)$/i, audio: /\.(m4a|opus|amr|flac|wma|aac)$/i, video: /\.(mkv|mov|avi|flv|wmv)$/i };

let files = [];

const kindOf = (file) => Object.keys(ENDINGS).find((kind) => file.type.startsWith(`${kind}/`) || ENDINGS[kind].test(file.name));

export const attachedFiles = () => files;

export function setAttached(list) {
  files = list;
  $("attached").hidden = !files.length;
  $("attached").replaceChildren(...files.map(rowOf));
}

function rowOf(file) {
  const row = $("attachment").content.cloneNode(true);
  row.querySelector(".name").textContent = file.name;
  row.querySelector(".remove").setAttribute("aria-label", `Remove ${file.name}`);
  row.querySelector(".remove").onclick = () => {
    setAttached(files.filter((other) => other !== file));
    $("text").focus();
  };
  return row;
}

// Attaches the files that can be sent, and returns what is wrong with the others, if anything.
export function attachFiles(chosen) {
  const problems = [];
  for (const file of chosen) {
    if (!kindOf(file)) problems.push(`“${file.name}” is no picture, clip or video.`);
    else if (file.size > MOST_BYTES) problems.push(`“${file.name}” is larger than ${MOST_BYTES >> 20} MiB.`);
    else setAttached([...files, file]);
  }
  return problems.join(" ");
}

// Resolves to a file's kind and data URL. The server tells formats by their bytes, so the URL names none.
export function read(file) {
  const reader = new FileReader();
  reader.readAsDataURL(new Blob([file]));
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve({ file, kind: kindOf(file), url: reader.result });
    reader.onerror = () => reject(Object.assign(reader.error, { file }));
  });
}
