"""The app that `fedsketch run --engine flower` names, so that it needs no checkout."""

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedsketch.engines.flower import respond, serve

server = ServerApp()
server.main()(serve)

client = ClientApp()
client.train()(respond)
