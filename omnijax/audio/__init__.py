"""Reading, resampling and encoding sound. WAV and PCM need no PyAV."""
