"""How the server stops."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from finetune.notices import logger

_SECONDS_TO_READ_AN_ANSWER = 10


class Server(uvicorn.Server):
    """After a signal it answers what it has accepted, however long that takes. A second Ctrl-C ends it at once."""

    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False, ws="none"))
        self._batches = app.state.batches

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._batches.is_busy:
            logger.info("Answering the accepted requests before stopping. Ctrl-C drops them.")
        watch = asyncio.create_task(self._drop_stuck_clients())
        await super().shutdown(sockets)
        watch.cancel()

    async def _drop_stuck_clients(self) -> None:
        idle = 0
        while idle < _SECONDS_TO_READ_AN_ANSWER:
            await asyncio.sleep(1)
            idle = 0 if self._batches.is_busy else idle + 1
        for connection in list(self.server_state.connections):
            connection.transport.abort()
