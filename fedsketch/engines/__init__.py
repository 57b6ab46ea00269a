"""Engines move messages between the server and the clients, and hold no mathematics. Private, but for `flower`."""
