"""From a user's text and options to a talker's prompt rows."""
