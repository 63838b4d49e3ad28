"""`minitp doctor`: what this machine has, and whether minitp's GPU path works on it."""
