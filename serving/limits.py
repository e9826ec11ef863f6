"""Sets the most that the server takes. docs/security.md lists these limits, and those that are beside their code."""

CONNECTIONS = 8192
HEAD_BYTES = 32 << 10  # a request's first line and its headers
HEAD_S = 15
PIPELINED_REQUESTS = 64

BODY_BYTES = 64 << 20
UPLOAD_BYTES = 1 << 30  # of a form with a clip to transcribe, which waits on the disk
FORM_FIELDS = 64
ALL_BODIES_BYTES = 4 << 30  # of the requests that are open
BODY_PAUSE_S = 60
UNREAD_REPLY_S = 600
JSON_DEPTH = 32
JSON_VALUES = 500_000
TEXT_CHARS = 100_000
NAME_CHARS = 1000  # of a model, a voice, a language or an event
LOCATION_CHARS = 8192  # of a path or a URL
PRONUNCIATIONS = 1000  # in one request
BATCH_ITEMS = 32
OPEN_REQUESTS = 4096
TEMPORARY_BYTES = 2 << 30  # of the whole replies that wait on the disk
CLIPS_AT_ONCE = 16  # being decoded or encoded
LONG_CLIPS_AT_ONCE = 4
LONG_CLIPS_WITH_WAITING = 12
LONG_CLIP_WAIT_S = 120
TRANSCRIPTIONS = 256

SOCKETS = 1024
MESSAGE_BYTES = 16 << 20
FIRST_MESSAGE_S = 10
IDLE_S = 600
IDLE_WHILE_STOPPING_S = 5
UNITS_PER_SOCKET = 4096  # sentences and acknowledgements that wait to be sent
RESPONSES_PER_SOCKET = 256
SIDE_RESPONSES = 4  # of a conversation's socket: those outside the conversation, and likewise transcriptions
CONVERSATION_ITEMS = 1024
CONVERSATION_BYTES = 64 << 20
MESSAGE_FRAGMENTS = 65_536
METADATA_BYTES = 16 << 10
BAD_MESSAGES = 100, 10  # on one socket: at once, and then each second
LOGGED_REFUSALS = 500, 50  # likewise, in one process

CALL_MESSAGE_BYTES = 15 << 20  # These are the limits of a call in full duplex.
CALL_EVENTS = 4096, 512  # at once, and then each second. A large or a rare event counts as several.
CALL_INPUT_BYTES = 16 << 20  # of the sound, as floats, and the frames that wait for the model
CALL_FRAME_CHARS = 4_000_000
CALL_IDLE_S, LONGEST_CALL_IDLE_S = 300, 3600
CALL_UNREAD_S = 30
CALL_RECORD_BYTES = 4 << 20
CALL_SYSTEM_ITEMS = 16
RECORDED_TURN_UNITS = 3600
SILENT_UNITS = 64  # that stand in for a client which has stopped sending
UNITS_BEFORE_ANSWER = 8  # for which a response that was asked for waits for the model to speak
RESUME_S = 30
JOURNAL_S, JOURNAL_BYTES = 60, 8 << 20
CALLS_OPENING = 8  # in one process; more wait their turn
CALL_THREADS = 128

FETCH_BYTES = 60 << 20
FETCH_S = 20
REDIRECTS = 5
