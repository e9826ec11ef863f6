// Plays 16-bit PCM as it arrives, draws it, and keeps it for saving.

const HEAD_START_S = 0.08;
const PEAKS_PER_SECOND = 200;

export class Player {
  constructor(canvas) {
    this.canvas = canvas;
    this.context = new AudioContext(); // now, while the click still permits sound
    this.chunks = [];
    this.peaks = [];
    this.samples = 0;
    this.leftOver = new Uint8Array();
    this.endsAt = 0;
    this.playing = true;
    this.complete = false;
    this.ended = new Promise((resolve) => (this.onEnded = resolve));
    this.draw();
  }

  // A context at the audio's own rate, since chunks that are resampled one by one would click.
  open(rate, channels) {
    const permitted = this.context;
    Object.assign(this, { rate, channels, context: new AudioContext({ sampleRate: rate }) });
    permitted.close();
  }

  get seconds() {
    return this.samples ? this.samples / this.rate : 0;
  }

  // The network may cut a chunk anywhere, even inside a sample.
  push(bytes) {
    const joined = new Uint8Array(this.leftOver.length + bytes.length);
    joined.set(this.leftOver);
    joined.set(bytes, this.leftOver.length);
    const length = Math.floor(joined.length / (2 * this.channels));
    this.leftOver = joined.slice(2 * this.channels * length);
    if (!length) return;
    const pcm = new Int16Array(joined.buffer, 0, length * this.channels);
    const buffer = this.context.createBuffer(this.channels, length, this.rate);
    for (let channel = 0; channel < this.channels; channel++) {
      const floats = buffer.getChannelData(channel);
      for (let i = 0; i < length; i++) {
        floats[i] = pcm[i * this.channels + channel] / 32768;
        const bin = Math.floor(((this.samples + i) * PEAKS_PER_SECOND) / this.rate);
        this.peaks[bin] = Math.max(this.peaks[bin] ?? 0, Math.abs(floats[i]));
      }
    }
    const source = new AudioBufferSourceNode(this.context, { buffer });
    source.connect(this.context.destination);
    const now = this.context.currentTime;
    if (this.endsAt <= now) this.endsAt = Math.ceil((now + HEAD_START_S) * this.rate) / this.rate;
    source.start(this.endsAt);
    this.endsAt += buffer.duration;
    this.samples += length;
    this.chunks.push(pcm);
  }

  stop() {
    if (!this.playing) return;
    this.playing = false;
    this.context.close();
    this.paint(1);
    this.onEnded();
  }

  draw() {
    if (!this.playing) return;
    const left = Math.max(this.endsAt - this.context.currentTime, 0);
    if (this.complete && !left) return this.stop();
    this.paint(1 - left / (this.seconds || 1));
    requestAnimationFrame(() => this.draw());
  }

  paint(played) {
    const width = (this.canvas.width = Math.round(this.canvas.clientWidth * devicePixelRatio));
    const height = (this.canvas.height = Math.round(this.canvas.clientHeight * devicePixelRatio));
    const pen = this.canvas.getContext("2d");
    pen.fillStyle = getComputedStyle(this.canvas).color;
    const step = this.peaks.length / width;
    for (let x = 0; step && x < width; x++) {
      const peak = Math.max(...this.peaks.slice(Math.floor(x * step), Math.ceil((x + 1) * step)));
      const size = Math.max(peak * height, 1);
      pen.globalAlpha = x / width <= played ? 1 : 0.35;
      pen.fillRect(x, (height - size) / 2, 1, size);
    }
  }

  wav() {
    const block = 2 * this.channels;
    const size = this.samples * block;
    const format = new Uint32Array([16, 1 | (this.channels << 16), this.rate, this.rate * block, block | (16 << 16)]);
    const header = ["RIFF", new Uint32Array([size + 36]), "WAVEfmt ", format, "data", new Uint32Array([size])];
    return new Blob([...header, ...this.chunks], { type: "audio/wav" });
  }
}
