"""Readers and validators for user data: files, solutions, questions, pools and answers."""
