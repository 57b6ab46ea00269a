"""The round: settings, the task interface, the client's and the server's steps, and messages. Private."""
