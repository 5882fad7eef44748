"""Ctrl-C and SIGTERM unwind a command, so that it clears up after itself, and end it without a traceback."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

_SIGNALLED = 128  # a shell's status for a signal, less the signal's number
_RETRY_SECONDS = 0.05


class _Interrupt(KeyboardInterrupt):
    """Once a plain KeyboardInterrupt has passed through `exec`, Python ends by SIGINT whatever the status."""


def run_interruptibly(command: Callable[[], int]) -> int:
    """The command's exit status, or that of the signal that stopped it."""
    if threading.current_thread() is not threading.main_thread():  # the only one that gets signals
        return command()
    received: list[int] = []
    try:
        with ExitStack() as restore:
            _raise_on_signals(received, restore)
            return command()
    except KeyboardInterrupt:
        return _SIGNALLED + (received[0] if received else signal.SIGINT)
    except Exception:
        if received:  # Libraries turn the interrupt into errors of their own, as an import does.
            return _SIGNALLED + received[0]
        raise


def _raise_on_signals(received: list[int], restore: ExitStack) -> None:
    """Until `restore` closes, a signal is added to `received`, and raises `_Interrupt`."""
    report = sys.unraisablehook

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise _Interrupt

    def interrupt_again(unraisable: "sys.UnraisableHookArgs") -> None:
        """Within a finaliser, Python would print the interrupt and carry on."""
        if unraisable.exc_type is not _Interrupt:
            report(unraisable)
            return
        timer = threading.Timer(_RETRY_SECONDS, signal.pthread_kill, [threading.get_ident(), received[0]])
        restore.callback(timer.cancel)
        timer.start()

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as in a background job, or set by C code
            restore.callback(signal.signal, number, signal.signal(number, interrupt))
    restore.callback(setattr, sys, "unraisablehook", report)
    sys.unraisablehook = interrupt_again
