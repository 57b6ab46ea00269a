"""The ClientApp of `flwr run .`. A node takes its settings from the server's first message."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedsketch.engines.flower import respond

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    return respond(message, context)
