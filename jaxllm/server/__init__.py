"""The engine behind HTTP: OpenAI's routes, llama.cpp's, and a page."""
