"""One engine decodes for the server, `chat`, `eval` and `Llama`. Start reading at `engine.py`."""
