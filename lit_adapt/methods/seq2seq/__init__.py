"""Text generation with an encoder-decoder."""
