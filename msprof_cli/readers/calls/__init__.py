"""Readers of communication dumps. Each turns one rank's files into a `trace.calls.Dump`."""
