"""Compares omnijax with PyTorch on a checkpoint. `comparison` chooses the checks, and `pytorch` has their side."""
