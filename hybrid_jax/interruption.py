"""Ends a command promptly on SIGINT, SIGTERM or SIGHUP, after any sweep has saved its runs.

The handlers raise no exception. Python discards one that is raised in a garbage collection
callback, and delivers none while the main thread is in native code, such as the compiler.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

EXIT_STATUS = 130

_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_MESSAGE = "Stopped. Run the same command again to resume."

_stop_requested, _exit_deferred = threading.Event(), threading.Event()
_exit_lock = threading.Lock()


@contextlib.contextmanager
def exit_on_signal() -> Iterator[None]:
    """Within this context, a signal ends the process. Call it from the main thread."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def watch_signals() -> None:
        with receiver:
            while numbers := receiver.recv(64):
                if set(numbers) & set(_SIGNALS):
                    _stop_requested.set()
                    if not _exit_deferred.is_set():
                        exit_process()

    def forward_signal(number: int, _: object) -> None:
        # An event loop in the main thread replaces the wakeup descriptor while it runs.
        with contextlib.suppress(OSError):
            sender.send(bytes([number]))

    _stop_requested.clear()
    threading.Thread(target=watch_signals, daemon=True).start()
    previous_descriptor = signal.set_wakeup_fd(sender.fileno())
    handled = [x for x in _SIGNALS if signal.getsignal(x) != signal.SIG_IGN]  # As under nohup.
    previous_handlers = {number: signal.signal(number, forward_signal) for number in handled}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_descriptor)
        sender.close()


@contextlib.contextmanager
def defer_exit() -> Iterator[threading.Event]:
    """Within this context, a signal only sets the event. The process ends with the context."""
    _exit_deferred.set()
    try:
        yield _stop_requested
    finally:
        _exit_deferred.clear()
    if _stop_requested.is_set():
        exit_process()


def exit_process() -> NoReturn:
    """Exits without joining threads, which may be compiling. Every file write is atomic."""
    with _exit_lock:
        with contextlib.suppress(OSError):  # After SIGHUP, the terminal is closed.
            print(_MESSAGE, file=sys.stderr, flush=True)
            sys.stdout.flush()
        os._exit(EXIT_STATUS)
