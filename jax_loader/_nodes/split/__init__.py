"""`split`: random parts of an indexed source, with each record, episode or group whole on one side."""
