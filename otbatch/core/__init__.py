"""The types and limits that every layer shares."""
