"""The one way to run a function in other processes, on this machine or on Ray."""
