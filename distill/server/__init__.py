"""An OpenAI-compatible server for one `Llama`."""
