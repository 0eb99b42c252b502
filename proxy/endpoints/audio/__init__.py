"""Transcription and translation: the upload, its decoding, and the answer in each format."""
