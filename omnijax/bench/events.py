"""Reads a reply of server-sent events, without parsing the JSON around its audio or decoding that."""

_AUDIO, _WORD = b'"audio": "', b'"start_ms"'


class Events:
    """Is given a reply's body in parts, and picks out the audio and the word times."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self.num_words = 0
        self.is_done = False

    def add(self, body: bytes) -> list[bytearray]:
        """Returns the audio, in base64, of the events that these bytes complete."""
        audio, data, start = [], self._unfinished, 0
        searched = len(data)
        data += body
        while (end := data.find(b"\n", max(start, searched))) >= 0:
            if data.startswith(b'data: {"type": "speech.audio.delta"', start):
                first = data.index(_AUDIO, start) + len(_AUDIO)
                audio.append(data[first : data.index(b'"', first)])
            elif data.startswith(b'data: {"type": "speech.audio.timestamps"', start):
                self.num_words += data.count(_WORD, start, end)
            self.is_done |= data.startswith(b'data: {"type": "speech.audio.done"', start)
            start = end + 1
        del data[:start]
        return audio

    @property
    def fault(self) -> str | None:
        """Returns what is wrong with a reply that has ended, or None."""
        return None if self.is_done and self.num_words else "the reply lacks its word times or its last event"


def decoded_size(base64: bytearray) -> int:
    """Returns how many bytes some base64 stands for."""
    return len(base64) // 4 * 3 - base64.count(b"=", -2)
