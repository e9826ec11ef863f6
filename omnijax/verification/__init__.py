"""Compares omnijax with PyTorch on a checkpoint. Only `pytorch` imports it."""
