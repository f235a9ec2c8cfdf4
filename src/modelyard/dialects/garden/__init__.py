"""The TensorFlow Model Garden's two trainers."""
