"""The rules that decide how a run has ended, and the messages that say why."""
