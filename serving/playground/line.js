// Holds a call's WebSocket, and resumes the session on a new one if it drops.

import { openSocket } from "./api.js";

const RETRY_MS = 1000;
const RESUME_MS = 30_000; // how long the server keeps a session for its client
const BACKLOG_BYTES = 1 << 20;

export class Line {
  resume = null; // the event that would resume the session
  droppedAt = null;
  isUp = false;

  // `onEvent` is given the server's events, and two of this line's: "line.dropped", and at the end "line.ended".
  constructor(session, onEvent) {
    this.onEvent = onEvent;
    this.connect({ type: "session.update", session });
  }

  // What is said while the line is down or clogged is lost, as on a telephone. Sent later, it would delay all the rest.
  get takesSound() {
    return this.isUp && this.socket.bufferedAmount < BACKLOG_BYTES;
  }

  connect(first) {
    const socket = (this.socket = openSocket("v1/realtime"));
    socket.onopen = () => socket.send(JSON.stringify(first));
    socket.onmessage = (message) => this.receive(JSON.parse(message.data));
    socket.onclose = () => {
      this.isUp = false;
      this.droppedAt ??= performance.now();
      if (!this.resume || performance.now() - this.droppedAt > RESUME_MS) return this.onEvent({ type: "line.ended" });
      this.retry = setTimeout(() => this.connect(this.resume), RETRY_MS);
      this.onEvent({ type: "line.dropped" });
    };
  }

  receive(event) {
    if (event.resume_token) {
      const opening = { type: "session.resume", session_id: event.session.id, last_received_server_event_seq: 0 };
      this.resume = { ...opening, ...this.resume, resume_token: event.resume_token };
      this.isUp = true;
      this.droppedAt = null;
    }
    if (event.server_event_seq) this.resume.last_received_server_event_seq = event.server_event_seq;
    if (!this.isUp || /^session\.(closed|expired|replaced|resync_required)$/.test(event.type)) this.resume = null;
    this.onEvent(event);
  }

  send(type, fields) {
    if (this.isUp) this.socket.send(JSON.stringify({ type, ...fields }));
  }

  // Tells the server, which would otherwise keep the session's place for a while.
  close() {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify({ type: "session.close" }));
    clearTimeout(this.retry);
    this.socket.onclose = this.socket.onmessage = null;
    this.socket.close();
  }
}
