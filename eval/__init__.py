"""These modules measure drafts against plain decoding."""
