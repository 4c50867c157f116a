"""Serves one `Llama` in OpenAI's protocol."""
