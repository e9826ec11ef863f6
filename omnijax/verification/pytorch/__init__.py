"""Runs each family in PyTorch, on the CPU in float32. Nothing else in omnijax imports PyTorch or transformers."""

import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
