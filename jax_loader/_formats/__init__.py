"""One file for each format: a `Reader` and the public function that opens it."""
