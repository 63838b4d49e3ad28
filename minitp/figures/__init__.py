"""Drawing, with no knowledge of the rest of minitp. matplotlib is slow to import, so it is imported late."""
