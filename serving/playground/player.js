// Plays 16-bit PCM as it arrives, draws it, and keeps it for playing again and for saving.

const HEAD_START_S = 0.08;
const PEAKS_PER_SECOND = 200;

export class Player {
  // `onPlayed` is told how many seconds have been played, and null when playing stops.
  constructor(canvas, onPlayed = () => {}) {
    this.onPlayed = onPlayed;
    this.canvas = canvas;
    this.chunks = [];
    this.peaks = [];
    this.samples = 0;
    this.complete = false;
    this.context = null;
  }

  get seconds() {
    return this.samples ? this.samples / this.rate : 0;
  }

  get playing() {
    return this.context !== null;
  }

  // Plays from the start, and resolves at the end or when stopped. A browser permits sound only during a click.
  play() {
    this.stop();
    this.context = new AudioContext({ sampleRate: this.rate });
    this.endsAt = 0;
    for (const pcm of this.chunks) this.schedule(pcm);
    this.frame = requestAnimationFrame(() => this.draw());
    return new Promise((resolve) => (this.onEnded = resolve));
  }

  // Changes to a context at the audio's own rate, since chunks that are resampled one by one would click.
  open(rate, channels) {
    const permitted = this.context;
    Object.assign(this, { rate, channels, context: new AudioContext({ sampleRate: rate }) });
    permitted.close();
  }

  push(bytes) {
    const pcm = new Int16Array(bytes.buffer);
    for (let i = 0; i < pcm.length; i++) {
      const bin = Math.floor(((this.samples + i / this.channels) * PEAKS_PER_SECOND) / this.rate);
      this.peaks[bin] = Math.max(this.peaks[bin] ?? 0, Math.abs(pcm[i]) / 32768);
    }
    this.samples += pcm.length / this.channels;
    this.chunks.push(pcm);
    this.schedule(pcm);
  }

  // No more will be pushed, so playing ends with what there is.
  finish() {
    this.complete = true;
  }

  stop() {
    if (!this.playing) return;
    cancelAnimationFrame(this.frame);
    this.context.close();
    this.context = null;
    this.paint(1);
    this.onPlayed(null);
    this.onEnded();
  }

  schedule(pcm) {
    const buffer = this.context.createBuffer(this.channels, pcm.length / this.channels, this.rate);
    for (let channel = 0; channel < this.channels; channel++) {
      const floats = buffer.getChannelData(channel);
      for (let i = 0; i < floats.length; i++) floats[i] = pcm[i * this.channels + channel] / 32768;
    }
    const source = new AudioBufferSourceNode(this.context, { buffer });
    source.connect(this.context.destination);
    const now = this.context.currentTime;
    if (this.endsAt <= now) this.endsAt = Math.ceil((now + HEAD_START_S) * this.rate) / this.rate;
    source.start(this.endsAt);
    this.endsAt += buffer.duration;
  }

  draw() {
    const left = Math.max(this.endsAt - this.context.currentTime, 0);
    if (this.complete && !left) return this.stop();
    this.paint(1 - left / (this.seconds || 1));
    this.onPlayed(this.seconds - left);
    this.frame = requestAnimationFrame(() => this.draw());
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
