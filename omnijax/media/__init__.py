"""Opens the images, videos and clips that people put in a conversation, and checks their size before decoding."""
