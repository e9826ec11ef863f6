// The microphone, the camera and the loudspeaker of a call.

const HEAD_START_S = 0.2;
const FRAME_SIDE = 640;

// Gives a device's stream back when it is closed, even if that happens while the browser is still asking for it.
class Device {
  closed = false;

  async take(wanted) {
    this.stream = await navigator.mediaDevices.getUserMedia(wanted);
    if (this.closed) this.close();
    return !this.closed;
  }

  close() {
    this.closed = true;
    for (const track of this.stream?.getTracks() ?? []) track.stop();
  }
}

export class Microphone extends Device {
  context = new AudioContext(); // at the device's own rate, the only one that every browser connects a microphone to

  // `onSamples` is given each Int16Array. Without echo cancellation the model would hear itself, and answer.
  async open(onSamples, onLost) {
    if (!(await this.take({ audio: { echoCancellation: true, noiseSuppression: true, autoGainControl: true } }))) return;
    this.stream.getTracks()[0].onended = onLost;
    await this.context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    const capture = new AudioWorkletNode(this.context, "capture", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });
    capture.port.onmessage = (event) => onSamples(event.data);
    this.context.createMediaStreamSource(this.stream).connect(capture);
  }

  // A muted microphone sends silence, so the model's clock goes on.
  set muted(isMuted) {
    for (const track of this.stream.getTracks()) track.enabled = !isMuted;
  }

  close() {
    if (!this.closed) this.context.close();
    super.close();
  }
}

export class Camera extends Device {
  async open(video) {
    if (await this.take({ video: true })) (this.video = video).srcObject = this.stream;
  }

  // Returns the present picture as a JPEG in base64, or null if there is none yet.
  frame() {
    if (!this.video?.videoWidth) return null;
    const scale = Math.min(FRAME_SIDE / Math.max(this.video.videoWidth, this.video.videoHeight), 1);
    const canvas = Object.assign(document.createElement("canvas"), { width: scale * this.video.videoWidth, height: scale * this.video.videoHeight });
    canvas.getContext("2d").drawImage(this.video, 0, 0, canvas.width, canvas.height);
    return canvas.toDataURL("image/jpeg", 0.8).split(",")[1];
  }
}

// Plays a turn's pieces end to end, and keeps none of them. It must be made during a click.
export class Loudspeaker {
  sources = new Set();
  endsAt = 0;

  constructor(rate) {
    this.context = new AudioContext({ sampleRate: rate });
  }

  get waitingMs() {
    return 1000 * Math.max(this.endsAt - this.context.currentTime, 0);
  }

  // The next piece comes `nextInS` later, so a shorter piece waits for as long as it falls short.
  play(pcm, nextInS, onEnded) {
    const buffer = this.context.createBuffer(1, pcm.length, this.context.sampleRate);
    buffer.copyToChannel(Float32Array.from(pcm, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.context, { buffer });
    source.connect(this.context.destination);
    if (!this.waitingMs) {
      const startsAt = this.context.currentTime + HEAD_START_S + Math.max(nextInS - buffer.duration, 0);
      this.endsAt = Math.ceil(startsAt * buffer.sampleRate) / buffer.sampleRate;
    }
    source.start(this.endsAt);
    this.endsAt += buffer.duration;
    this.sources.add(source);
    source.onended = () => this.sources.delete(source) && onEnded();
  }

  stop() {
    for (const source of this.sources) source.stop();
    this.sources.clear();
    this.endsAt = 0;
  }

  close() {
    this.stop();
    this.context.close();
  }
}
