"""Each way to make a draft has a folder here."""
