"""From a clip to its transcript, and from a text and its sound to the times of its words."""
