"""Runs a learner's file through its checks, in processes of their own, and reports what happened."""
