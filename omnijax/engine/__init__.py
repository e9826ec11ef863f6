"""Continuous batching: the scheduler, the compiled steps and the device state that they update."""
