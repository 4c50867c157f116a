"""Aligning trains a small pretrained model toward the teacher, as it is."""
