// Runs on the audio thread, and passes the microphone's samples on as 16-bit PCM, 40 ms at a time.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    piece = new Int16Array(Math.round(sampleRate / 25));
    filled = 0;

    process([[samples = []]]) {
      for (const sample of samples) {
        this.piece[this.filled++] = 32767 * Math.max(-1, Math.min(sample, 1));
        if (this.filled < this.piece.length) continue;
        this.port.postMessage(this.piece);
        this.filled = 0;
      }
      return true;
    }
  },
);
