"""Requests, scheduling and the step loop: integers and arrays, with no torch."""
