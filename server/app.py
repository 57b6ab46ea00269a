"""The ServerApp of `flwr run .`. Its settings are the run config: see [tool.flwr.app.config]."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsketch.engines.flower import serve

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    serve(grid, context)
