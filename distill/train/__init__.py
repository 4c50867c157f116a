"""Distils a student toward the cached teacher."""
