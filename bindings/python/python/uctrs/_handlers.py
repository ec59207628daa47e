"""Runs a worker's active message handlers.

They cannot run inside the library's progress calls, which hold the worker's lock. Each handler has
a task that receives its messages instead, on an event loop that runs while there are handlers.
"""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable

from ._errors import Error, InvalidError
from ._native import Message, Worker

Handler = Callable[[Message], object]

# How many queued messages one handler gets before the other handlers have their turn.
_MAX_BURST = 64

_logger = logging.getLogger("uctrs")


class HandlerDispatcher:
    def __init__(self) -> None:
        # Only the loop's thread uses these two.
        self._handlers: dict[int, Handler] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        # The lock guards the loop, which runs while any task or pending call uses it.
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._user_count = 0

    def set_handler(self, worker: Worker, handler_id: int, handler: Handler) -> None:
        if not callable(handler):
            raise TypeError(f"handler is a {type(handler).__name__}, not a callable")

        def install() -> None:
            self._handlers[handler_id] = handler
            if handler_id not in self._tasks:
                loop, _ = self._acquire_loop()
                task = loop.create_task(self._serve(worker, handler_id))
                task.add_done_callback(lambda _: self._release_loop())
                self._tasks[handler_id] = task

        self._call_on_loop(install)

    def remove_handler(self, handler_id: int) -> None:
        def uninstall() -> None:
            self._handlers.pop(handler_id, None)
            task = self._tasks.pop(handler_id, None)
            # A handler that removes itself runs to its end.
            if task is not None and task is not asyncio.current_task():
                task.cancel()

        self._call_on_loop(uninstall)

    def _call_on_loop(self, function: Callable[[], None]) -> None:
        async def call() -> None:
            function()
            await asyncio.sleep(0)  # This lets a cancelled task withdraw its receive.

        loop, thread = self._acquire_loop()
        try:
            if thread is threading.current_thread():
                function()
            else:
                asyncio.run_coroutine_threadsafe(call(), loop).result()
        finally:
            self._release_loop()

    def _acquire_loop(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
        with self._lock:
            if self._running is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(
                    target=_run_loop, args=[loop], name="uct-handlers", daemon=True
                )
                thread.start()
                self._running = loop, thread
            self._user_count += 1
            return self._running

    def _release_loop(self) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0 and self._running is not None:
                (loop, _), self._running = self._running, None
                loop.call_soon_threadsafe(loop.stop)

    async def _serve(self, worker: Worker, handler_id: int) -> None:
        task, message_count, failure = asyncio.current_task(), 0, None
        while self._tasks.get(handler_id) is task:
            try:
                request = worker.irecv_active(handler_id)
            except InvalidError:  # The worker is closed, which also explains `failure`.
                del self._tasks[handler_id], self._handlers[handler_id]
                return
            if failure is not None:
                _logger.warning(
                    "a message for handler %d is lost: %s", handler_id, failure
                )
            try:
                # A queued message needs no coroutine.
                message = request.wait() if request.done() else await request
                failure = None
            except Error as error:
                failure = str(error)
            else:
                await self._run_handler(handler_id, message)
            message_count += 1
            if message_count % _MAX_BURST == 0:
                await asyncio.sleep(0)

    async def _run_handler(self, handler_id: int, message: Message) -> None:
        try:
            result = self._handlers[handler_id](message)
            if inspect.isawaitable(result):
                await result
        except Exception:
            _logger.exception("handler %d raised an exception", handler_id)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
    finally:
        loop.close()
