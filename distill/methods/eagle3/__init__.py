"""An EAGLE-3 head drafts from three of the target's hidden states."""
