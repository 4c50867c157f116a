"""Each command has one public function here."""
